// Turns what the ranks write into whole, tagged lines on the job's standard output and error.
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "supervisor/async_writer.h"
#include "supervisor/link.h"

struct console;

// One rank's standard output or error.
struct output {
  uv_poll_t poll;
  int descriptor;
  bool open;
  struct console *console; // NULL if it is not shown
  struct destination *log; // or NULL
  char tag[48];
  uint64_t written_at; // when the latest bytes came, or when it was opened
  size_t tail_limit;
  struct buffer tail;       // the latest bytes, for a report
  struct buffer unfinished; // the start of a line
  LIST_ENTRY(output) all;
};

// With `whole_lines` off, bytes pass as they come. A tag has `prefix` before the rank.
void output_start(bool whole_lines, bool tag_stdout, bool tag_stderr, const char *prefix);
// Takes over `descriptor`, the pipe from the rank's descriptor `standard` (1 or 2).
void output_open(struct output *output, int descriptor, int standard, int rank, bool shown,
                 struct destination *log);
// Reads what the rank has written so far.
void output_read_now(struct output *output);
// Reads again, if reading had paused for the writer to catch up.
void output_resume(void);
// Takes what is left in every pipe, once all processes are gone.
void output_finish(void);

// Writes lines that another node has already tagged. `source` stands for that node's stream.
void output_relay(struct output *source, const struct message_output *message);
// Whether the ranks should wait for the reader.
bool output_is_behind(void);

// Tells a spoke's output of the link to the hub; NULL means that the hub is lost. With
// `sends_output`, the ranks' output goes to the hub and not to this node's own.
void output_set_hub(struct link *hub, bool sends_output, bool hub_has_terminal);
// Sends an output or trace_events message. The hub answers each with an output_credit, and a spoke
// stops reading from its ranks while more than a few are unanswered.
void output_send(struct link *link, const union message *message);
void output_take_credit(void);

// Sends all output over a link, in place of writing it; NULL ends that.
void output_divert(struct link *link);
// While output is diverted, sends all that the rank has written so far, an unfinished line too.
void output_catch_up(struct output *output);
