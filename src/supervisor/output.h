// Turns what the ranks write into whole, tagged lines on the job's standard output and error.
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "supervisor/link.h"
#include "supervisor/writer.h"

struct console;

// One rank's standard output or error.
struct output {
  uv_poll_t poll;
  int descriptor;
  bool open;
  struct console *console; // NULL if it is not shown
  struct destination *log; // or NULL
  char tag[48];
  bool keeps_end;
  struct buffer end;        // the latest bytes, for a report
  struct buffer unfinished; // the start of a line
  LIST_ENTRY(output) all;
};

// With `whole_lines` off, bytes pass as they come. A tag has `prefix` before the rank.
void output_start(bool whole_lines, bool tag_stdout, bool tag_stderr, const char *prefix);
// Takes over `descriptor`, the pipe from the rank's descriptor `standard` (1 or 2).
void output_open(struct output *output, int descriptor, int standard, int rank, bool shown,
                 struct destination *log);
// Takes what has been written so far.
void output_read_now(struct output *output);
// Reads again, if reading had paused for the writer to catch up.
void output_resume(void);
// Takes what is left in every pipe, once all processes are gone.
void output_finish(void);

// Takes what another node has made of its ranks' descriptor `standard`. `source` stands for that.
void output_relay(struct output *source, int standard, const char *data, size_t bytes);
// Whether the ranks should wait for the reader.
bool output_is_behind(void);

// Only a few frames of output to the hub may be unanswered. With `started_by_owner`, all output
// goes there.
void output_count_on(struct link *hub, bool started_by_owner, bool hub_has_terminal);
// One such frame, which may also be for descriptor 3.
void output_send_frame(struct link *link, int standard, const struct buffer *bytes);
void output_take_credit(void);

// Sends all output over a link, in place of writing it; NULL ends that.
void output_divert(struct link *link);
// While it is diverted, sends on all that has been written so far.
void output_catch_up(struct output *output);
