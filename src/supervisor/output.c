// Whole, tagged lines. The start of a line is held back until its end comes. It is let out early
// if it is very long, if its rank ends, or if a terminal would show it as a prompt or a progress
// bar; then the line stays open, and is ended only if another rank writes in between.
#include "supervisor/output.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"

#define LINE_LIMIT MIB
// Standard error may end with the message of a crash. Of standard output only the last line is
// shown.
#define STDERR_TAIL_BYTES (32 * KIB)
#define STDOUT_TAIL_BYTES KIB
#define PROMPT_DELAY_MS 40
#define DIVERTED_FRAMES_LIMIT 4

// The state of the last line in a file. Standard output and error may share one.
struct cursor {
  const struct output *owner; // who has left the line open
  bool returned;              // it ended with a carriage return
};

struct console {
  struct destination destination;
  struct cursor *cursor;
  bool terminal, tagged;
};

static struct cursor cursors[2];
static struct console consoles[2] = {{.destination = {STDOUT_FILENO, "standard output", 0}},
                                     {.destination = {STDERR_FILENO, "standard error", 0}}};
static LIST_HEAD(, output) outputs;
static uv_timer_t prompt_timer;
static bool holds_lines, paused;
static const char *tag_prefix;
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

void output_start(bool whole_lines, bool tag_stdout, bool tag_stderr, const char *prefix) {
  tag_prefix = memory_copy_text(prefix);
  holds_lines = whole_lines;
  for (int i = 0; i < 2; i++) {
    consoles[i].cursor = &cursors[same_file(STDOUT_FILENO, STDERR_FILENO) ? 0 : i];
    consoles[i].terminal = isatty(consoles[i].destination.descriptor);
    consoles[i].tagged = i == 0 ? tag_stdout : tag_stderr;
  }
  uv_timer_init(uv_default_loop(), &prompt_timer);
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

// The length of the text up to and including the next character after which a tag is due.
static size_t stretch_length(const struct console *console, const char *data, size_t bytes) {
  const char *end = console->tagged ? memchr(data, '\n', bytes) : NULL;
  size_t length = end ? (size_t)(end - data) + 1 : bytes;
  end = console->tagged && console->terminal ? memchr(data, '\r', length) : NULL;
  return end ? (size_t)(end - data) + 1 : length;
}

static void emit(const struct output *output, const char *data, size_t bytes) {
  struct console *console = output->console;
  struct cursor *cursor = console->cursor;
  if (bytes > 0 && cursor->owner != output) {
    end_open_line(console);
  }
  for (size_t length; bytes > 0; data += length, bytes -= length) {
    length = stretch_length(console, data, bytes);
    if (console->tagged && (!cursor->owner || (cursor->returned && data[0] != '\n'))) {
      put(console, output->tag, strlen(output->tag));
    }
    put(console, data, length);
    cursor->owner = data[length - 1] == '\n' ? NULL : output;
    cursor->returned = console->terminal && data[length - 1] == '\r';
  }
}

// Writes what was held back and then `rest`, in one message, so that no other line comes between.
static void emit_with(struct output *output, const char *rest, size_t bytes) {
  if (output->unfinished.length + bytes > 0) {
    emit(output, output->unfinished.data, output->unfinished.length);
    emit(output, rest, bytes);
    buffer_free(&output->unfinished);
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

static void show_prompts(uv_timer_t *timer) {
  struct output *output;
  LIST_FOREACH (output, &outputs, all) {
    if (output->console && output->console->terminal) {
      emit_unfinished(output);
    }
  }
}

static void show(struct output *output, const char *data, size_t bytes) {
  const char *last_end = holds_lines ? memrchr(data, '\n', bytes) : data + bytes - 1;
  size_t whole = last_end ? (size_t)(last_end - data) + 1 : 0;
  if (whole > 0) {
    emit_with(output, data, whole);
  }
  buffer_append(&output->unfinished, data + whole, bytes - whole);
  if (output->unfinished.length >= LINE_LIMIT) {
    emit_unfinished(output);
  }
  // A pause in all output, or a carriage return, tells a prompt or a bar from half a line.
  bool redraws = memchr(data + whole, '\r', bytes - whole) != NULL;
  if (output->console->terminal && output->unfinished.length > 0 &&
      !(redraws && uv_is_active((uv_handle_t *)&prompt_timer))) {
    uv_timer_start(&prompt_timer, show_prompts, PROMPT_DELAY_MS, 0);
  }
}

static void close_output(struct output *output) {
  emit_unfinished(output);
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
  }
  if (bytes > 0 && output->log) {
    writer_add(output->log, data, (size_t)bytes);
  }
  if (bytes > 0 && output->console) {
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

void output_open(struct output *output, int descriptor, int standard, int rank, bool shown,
                 struct destination *log) {
  *output = (struct output){.descriptor = descriptor,
                            .open = true,
                            .written_at = clock_now(),
                            .tail_limit = standard == 1 ? STDOUT_TAIL_BYTES : STDERR_TAIL_BYTES,
                            .console = shown ? &consoles[standard - 1] : NULL,
                            .log = log};
  text_format(output->tag, sizeof output->tag, "[%s%d] ", tag_prefix, rank);
  LIST_INSERT_HEAD(&outputs, output, all);
  uv_poll_init(uv_default_loop(), &output->poll, descriptor); // also makes it non-blocking
  output->poll.data = output;
  uv_poll_start(&output->poll, UV_READABLE, on_readable);
}

void output_divert(struct link *link) {
  diversion = link;
  output_resume();
}

void output_read_now(struct output *output) {
  if (output->open) {
    read_some(output); // one read empties a pipe
  }
}

void output_catch_up(struct output *output) {
  if (diversion && output->open) {
    output_read_now(output);
    emit_unfinished(output);
    if (output->console && output->console->cursor->owner == output) {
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
