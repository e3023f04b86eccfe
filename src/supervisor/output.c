// Whole, tagged lines. The start of a line is held back until its end comes. It is let out early
// if it is very long, if its rank ends, or if it may be a prompt or a progress bar; then the line
// stays open, and is ended only if another rank writes in between.
#include "supervisor/output.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "supervisor/pseudo_terminal.h"

#define LINE_LIMIT MIB
// Standard error may end with the message of a crash. Of standard output only the last line is
// shown.
#define STDERR_TAIL_BYTES (32 * KIB)
#define STDOUT_TAIL_BYTES KIB
#define PROMPT_DELAY_MS 40
// Nobody types at a pipe, and there a line that is cut in two does more harm.
#define PROGRESS_DELAY_MS 400
// A pseudo-terminal holds 64 KiB, and gives at most 4 KiB to one read.
#define TERMINAL_READS 20
#define NARROWEST_COLUMNS 20
#define DIVERTED_FRAMES_LIMIT 4

// The state of the last line in a file. Standard output and error may share one.
struct cursor {
  const struct output *owner; // who has left the line open
  bool returned;              // it ended with a carriage return
};

struct console {
  struct destination destination;
  struct cursor *cursor;
  bool terminal;
};

static struct cursor cursors[2];
static struct console consoles[2] = {
    {.destination = {.descriptor = STDOUT_FILENO, .name = "standard output"}},
    {.destination = {.descriptor = STDERR_FILENO, .name = "standard error"}}};
static LIST_HEAD(, output) outputs;
static uv_timer_t prompt_timer, progress_timer;
static bool holds_lines, has_timestamps, paused;
static int terminal_rows, terminal_columns;
static output_listener *listener;
static struct link *diversion;
static struct buffer diverted;
// In a spoke, the link to the hub. Output on it is limited by credit. If the hub stopped reading
// the link instead, every other message on it would be held up too.
static const struct link *hub_link;
static int unanswered_frames;

static bool same_file(int a, int b) {
  struct stat first;
  struct stat second;
  return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

void output_start(bool whole_lines, bool timestamps) {
  holds_lines = whole_lines;
  has_timestamps = timestamps;
  for (int i = 0; i < 2; i++) {
    consoles[i].cursor = &cursors[same_file(STDOUT_FILENO, STDERR_FILENO) ? 0 : i];
    consoles[i].terminal = isatty(consoles[i].destination.descriptor);
  }
  uv_timer_init(uv_default_loop(), &prompt_timer);
  uv_timer_init(uv_default_loop(), &progress_timer);
}

bool output_is_behind(void) {
  int pending = !diversion || diversion == hub_link ? unanswered_frames : diversion->writes_pending;
  return writer_is_behind() || pending > DIVERTED_FRAMES_LIMIT;
}

void output_set_hub(struct link *hub, bool sends_output, bool hub_has_terminal) {
  hub_link = hub;
  unanswered_frames = 0;
  if (sends_output) {
    for (int i = 0; i < 2; i++) {
      consoles[i].terminal = hub_has_terminal;
      consoles[i].cursor = &cursors[hub_has_terminal ? 0 : i];
    }
  }
  output_divert(sends_output ? hub : NULL);
}

void output_take_credit(void) {
  if (unanswered_frames > 0) {
    unanswered_frames--;
  }
  output_resume();
}

void output_send(struct link *link, const union message *message) {
  link_send(link, message);
  if (link == hub_link) {
    unanswered_frames++;
  }
}

static void put(struct console *console, const char *data, size_t bytes) {
  if (diversion) {
    buffer_append(&diverted, data, bytes);
  } else {
    writer_add(&console->destination, data, bytes);
  }
}

static void send_diverted(const struct console *console) {
  if (diversion && diverted.length > 0) {
    output_send(diversion, MESSAGE(output, .is_stderr = console == &consoles[1],
                                   .bytes = field_of_buffer(&diverted)));
    diverted.length = 0;
  }
}

static void end_open_line(struct console *console) {
  if (console->cursor->owner && holds_lines) {
    put(console, "\n", 1);
  }
  *console->cursor = (struct cursor){0};
}

static size_t prefix_length(const struct output *output) {
  return strlen(output->tag) + (has_timestamps ? OUTPUT_TIMESTAMP_LENGTH : 0);
}

// The length of the text up to and including the next character after which a prefix is due.
static size_t stretch_length(const char *data, size_t bytes) {
  const char *end = memchr(data, '\n', bytes);
  size_t length = end ? (size_t)(end - data) + 1 : bytes;
  end = memchr(data, '\r', length);
  return end ? (size_t)(end - data) + 1 : length;
}

static void emit(const struct output *output, const char *data, size_t bytes) {
  struct console *console = output->console;
  struct cursor *cursor = console->cursor;
  bool has_prefix = prefix_length(output) > 0;
  if (bytes > 0 && cursor->owner != output) {
    end_open_line(console);
  }
  for (size_t length; bytes > 0; data += length, bytes -= length) {
    length = has_prefix ? stretch_length(data, bytes) : bytes;
    bool starts_line = !cursor->owner || (cursor->returned && data[0] != '\n');
    if (starts_line && has_timestamps) {
      put(console, output_log_timestamp(), OUTPUT_TIMESTAMP_LENGTH);
    }
    if (starts_line && *output->tag) {
      put(console, output->tag, strlen(output->tag));
    }
    put(console, data, length);
    cursor->owner = data[length - 1] == '\n' ? NULL : output;
    cursor->returned = data[length - 1] == '\r';
  }
}

// Writes what was held back and then `rest`, in one message, so that no other line comes between.
static void emit_with(struct output *output, const char *rest, size_t bytes) {
  if (output->unfinished.length + bytes > 0) {
    emit(output, output->unfinished.data, output->unfinished.length);
    emit(output, rest, bytes);
    buffer_free(&output->unfinished);
    output->redraws = false;
    send_diverted(output->console);
  }
}

static void emit_unfinished(struct output *output) { emit_with(output, NULL, 0); }

void output_relay(struct output *source, const struct message_output *message) {
  struct console *console = &consoles[message->is_stderr];
  const char *data = message->bytes.data;
  size_t bytes = message->bytes.length;
  if (bytes > 0) {
    if (console->cursor->owner != source) {
      end_open_line(console);
    }
    put(console, data, bytes);
    *console->cursor = (struct cursor){data[bytes - 1] == '\n' ? NULL : source};
    send_diverted(console);
  }
}

void output_say(const char *line) {
  static struct output own = {.console = &consoles[1], .tag = ""};
  if (consoles[1].cursor->owner && !holds_lines) {
    put(&consoles[1], "\n", 1);
  }
  emit_with(&own, line, strlen(line));
}

// Programs read standard output from a pipe, so there only a carriage return is taken for a bar.
static bool may_show_progress(const struct output *output) {
  return output->redraws || output->console == &consoles[1];
}

static void show_unfinished(uv_timer_t *timer);

// The timer is shared, so it may have been started for an earlier line.
static void show_if_overdue(struct output *output) {
  if (clock_now() - output->unfinished_since >= PROGRESS_DELAY_MS / 2 * CLOCK_MILLISECOND) {
    emit_unfinished(output);
  } else {
    uv_timer_start(&progress_timer, show_unfinished, PROGRESS_DELAY_MS, 0);
  }
}

static void show_unfinished(uv_timer_t *timer) {
  struct output *output;
  LIST_FOREACH (output, &outputs, all) {
    if (timer == &prompt_timer) {
      if (output->console->terminal) {
        emit_unfinished(output);
      }
    } else if (output->unfinished.length > 0 && may_show_progress(output)) {
      show_if_overdue(output);
    }
  }
}

// A pause in all output, or a carriage return, tells a prompt or a bar from half a line.
static void schedule_unfinished(const struct output *output) {
  bool is_on_terminal = output->console->terminal;
  uv_timer_t *timer = is_on_terminal ? &prompt_timer : &progress_timer;
  bool is_due_anyway = (output->redraws || !is_on_terminal) && uv_is_active((uv_handle_t *)timer);
  if (!is_due_anyway && (is_on_terminal || may_show_progress(output))) {
    uv_timer_start(timer, show_unfinished, is_on_terminal ? PROMPT_DELAY_MS : PROGRESS_DELAY_MS, 0);
  }
}

static void show(struct output *output, const char *data, size_t bytes) {
  const char *last_end = holds_lines ? memrchr(data, '\n', bytes) : data + bytes - 1;
  size_t whole = last_end ? (size_t)(last_end - data) + 1 : 0;
  if (whole > 0) {
    emit_with(output, data, whole);
  }
  if (output->unfinished.length == 0) {
    output->unfinished_since = output->written_at;
  }
  buffer_append(&output->unfinished, data + whole, bytes - whole);
  output->redraws |= memchr(data + whole, '\r', bytes - whole) != NULL;
  if (output->unfinished.length >= LINE_LIMIT || output->is_interactive) {
    emit_unfinished(output);
  } else if (output->unfinished.length > 0) {
    schedule_unfinished(output);
  }
}

static void close_output(struct output *output) {
  emit_unfinished(output);
  output_log_finish(&output->log, output->tag);
  LIST_REMOVE(output, all);
  output->open = false;
  uv_close((uv_handle_t *)&output->poll, NULL);
  close(output->descriptor);
}

static void keep_tail(struct output *output, const char *data, size_t bytes) {
  size_t kept = size_min(bytes, output->tail_limit);
  output->written_at = clock_now();
  if (output->tail.length > 2 * output->tail_limit) {
    buffer_drop_front(&output->tail, output->tail.length - output->tail_limit);
  }
  output->tail.length = kept < bytes ? 0 : output->tail.length;
  buffer_append(&output->tail, data + bytes - kept, kept);
}

// Returns whether there may be more to read right now.
static bool read_some(struct output *output) {
  static char data[64 * KIB];
  ssize_t bytes = read(output->descriptor, data, sizeof data);
  if (bytes > 0) {
    keep_tail(output, data, (size_t)bytes);
    output_log_add(&output->log, output->tag, data, (size_t)bytes);
  }
  if (bytes > 0 && listener) {
    listener(output->rank, output->console == &consoles[1], field_of(data, (size_t)bytes));
  }
  if (bytes > 0 && (output->is_shown || output->is_interactive)) {
    show(output, data, (size_t)bytes);
  }
  if (bytes == 0 || (bytes < 0 && errno != EAGAIN && errno != EINTR)) {
    close_output(output);
  }
  return bytes > 0;
}

static void on_readable(uv_poll_t *poll, int status, int events) {
  if (!output_is_behind()) {
    read_some(poll->data);
  } else {
    paused = true;
    uv_poll_stop(poll);
  }
}

// The terminal is narrower by the prefix, so that a bar of the full width still fits one line.
static void resize_terminal(const struct output *output) {
  int columns = terminal_columns - (int)prefix_length(output);
  pseudo_terminal_resize(output->descriptor, terminal_rows,
                         columns < NARROWEST_COLUMNS ? terminal_columns : columns);
}

void output_resize(int rows, int columns) {
  terminal_rows = rows;
  terminal_columns = columns;
  const struct output *output;
  LIST_FOREACH (output, &outputs, all) {
    if (output->is_terminal) {
      resize_terminal(output);
    }
  }
}

int output_open(struct output *output, int standard, struct output_settings settings) {
  struct console *console = &consoles[standard - 1];
  int ends[2];
  bool is_on_terminal = settings.may_use_terminal && settings.is_shown && console->terminal;
  bool is_terminal = (is_on_terminal || settings.needs_terminal) && pseudo_terminal_open(ends);
  if (!is_terminal && pipe2(ends, O_CLOEXEC) < 0) {
    return -1;
  }
  bool is_filtered = settings.is_shown && settings.log;
  *output = (struct output){.descriptor = ends[0],
                            .open = true,
                            .rank = settings.rank,
                            .is_terminal = is_terminal,
                            .is_shown = settings.is_shown,
                            .written_at = clock_now(),
                            .tail_limit = standard == 1 ? STDOUT_TAIL_BYTES : STDERR_TAIL_BYTES,
                            .console = console,
                            .tag = memory_copy_text(settings.tag),
                            .log = {.file = settings.log,
                                    .filter = is_filtered ? output_log_filter_of(standard) : NULL,
                                    .has_timestamps = has_timestamps}};
  if (is_terminal) {
    resize_terminal(output);
  }
  LIST_INSERT_HEAD(&outputs, output, all);
  uv_poll_init(uv_default_loop(), &output->poll, ends[0]); // also makes it non-blocking
  output->poll.data = output;
  uv_poll_start(&output->poll, UV_READABLE, on_readable);
  return ends[1];
}

void output_set_listener(output_listener *function) { listener = function; }

void output_set_interactive(struct output *output, bool is_interactive) {
  output_read_now(output);
  output->is_interactive = is_interactive;
}

void output_divert(struct link *link) {
  diversion = link;
  output_resume();
}

void output_read_now(struct output *output) {
  int reads_left = output->is_terminal ? TERMINAL_READS : 1; // One read empties a pipe.
  while (output->open && reads_left-- > 0 && read_some(output)) {
  }
}

void output_catch_up(struct output *output) {
  if (diversion && output->open) {
    output_read_now(output);
    emit_unfinished(output);
    if (output->console->cursor->owner == output) {
      end_open_line(output->console);
      send_diverted(output->console);
    }
  }
}

void output_resume(void) {
  if (paused && !output_is_behind()) {
    paused = false;
    struct output *output;
    LIST_FOREACH (output, &outputs, all) {
      uv_poll_start(&output->poll, UV_READABLE, on_readable);
    }
  }
}

void output_finish(void) {
  for (struct output *output; (output = LIST_FIRST(&outputs));) {
    if (!read_some(output) && output->open) {
      close_output(output);
    }
  }
  // A report may follow on standard error, and the shell's prompt on a terminal, so an open line is
  // ended there. Standard output that goes to a pipe or a file gets no byte added.
  end_open_line(&consoles[1]);
  send_diverted(&consoles[1]);
  if (consoles[0].terminal) {
    end_open_line(&consoles[0]);
    send_diverted(&consoles[0]);
  }
}
