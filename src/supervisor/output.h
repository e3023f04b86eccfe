// Turns what the ranks write into whole, tagged lines on the job's standard output and error.
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "supervisor/link.h"
#include "supervisor/output_log.h"

struct console;

// One rank's standard output or error.
struct output {
  uv_poll_t poll;
  int descriptor;
  bool open;
  int rank;
  bool is_terminal;    // the descriptor is a pseudo-terminal
  bool is_shown;       // by the job's options
  bool is_interactive; // its rank is in a debugger, so it is shown in any case, and at once
  bool redraws;        // `unfinished` has a carriage return
  struct console *console;
  struct output_log log;
  const char *tag;     // may be empty
  uint64_t written_at; // when the latest bytes came, or when it was opened
  size_t tail_limit;
  struct buffer tail;       // the latest bytes, for a report
  struct buffer unfinished; // the start of a line
  uint64_t unfinished_since;
  LIST_ENTRY(output) all;
};

struct output_settings {
  bool is_shown, may_use_terminal, needs_terminal;
  const char *tag;
  struct destination *log; // or NULL
  int rank;
};

// With `whole_lines` off, bytes pass as they come.
void output_start(bool whole_lines, bool timestamps);
// Returns what is to be the rank's descriptor `standard` (1 or 2), which the caller must close; or
// -1 with errno set.
int output_open(struct output *output, int standard, struct output_settings settings);
// Has a function called with all that the ranks write, shown or not.
typedef void output_listener(int rank, bool is_stderr, struct field bytes);
void output_set_listener(output_listener *function);
void output_set_interactive(struct output *output, bool is_interactive);
// Takes the size of the user's terminal.
void output_resize(int rows, int columns);
// Writes a line of our own to the job's standard error.
void output_say(const char *line);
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
