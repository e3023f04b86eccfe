// A log gets bytes as they come, so that it is up to date when the node dies.
#include "supervisor/output_log.h"

#include <errno.h>
#include <fcntl.h>
#include <time.h>

// A longer line is filtered in pieces.
#define FILTERED_LINE_LIMIT MIB

struct output_filter {
  struct destination *file;
  struct buffer texts; // a STRINGS field
};

static struct output_filter filters[2];

const char *output_log_timestamp(void) {
  static char text[OUTPUT_TIMESTAMP_LENGTH + 1];
  struct timespec now;
  struct tm local;
  clock_gettime(CLOCK_REALTIME, &now);
  size_t length = strftime(text, sizeof text, "%F %T", localtime_r(&now.tv_sec, &local));
  text_format(text + length, sizeof text - length, ".%03ld ", now.tv_nsec / 1000000);
  return text;
}

struct destination *output_log_open(const char *path, struct error *error) {
  int descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  int error_number = errno;
  if (descriptor < 0 && error_number != ENOSPC && error_number != EDQUOT) {
    error_set(error, "cannot write %s: %s", path, strerror(error_number));
    return NULL;
  }
  struct destination *file = memory_zeroed(1, sizeof *file);
  *file = (struct destination){
      .descriptor = descriptor, .name = memory_copy_text(path), .is_log = true};
  if (descriptor < 0) {
    writer_fail(file, error_number);
  }
  return file;
}

bool output_log_set_filter(const struct message_output_filter *settings, struct error *error) {
  struct output_filter *filter = &filters[settings->is_stderr];
  buffer_append(&filter->texts, settings->texts.data, settings->texts.length);
  filter->file = output_log_open(settings->path.data, error);
  return filter->file != NULL;
}

const struct output_filter *output_log_filter_of(int standard) {
  return filters[standard - 1].file ? &filters[standard - 1] : NULL;
}

static void filter_line(struct output_log *log, const char *tag) {
  const struct buffer *line = &log->unfiltered;
  struct field texts = field_of_buffer(&log->filter->texts);
  for (struct field text; message_next_string(&texts, &text);) {
    if (memmem(line->data, line->length, text.data, text.length)) {
      writer_add(log->filter->file, tag, strlen(tag));
      writer_add(log->filter->file, line->data, line->length);
      break;
    }
  }
  log->unfiltered.length = 0;
}

// Takes a line, or a part of one.
static void add_piece(struct output_log *log, const char *tag, const char *data, size_t bytes) {
  if (log->has_timestamps && !log->is_inside_line) {
    writer_add(log->file, output_log_timestamp(), OUTPUT_TIMESTAMP_LENGTH);
  }
  writer_add(log->file, data, bytes);
  log->is_inside_line = data[bytes - 1] != '\n';
  if (log->filter) {
    buffer_append(&log->unfiltered, data, bytes);
    if (!log->is_inside_line || log->unfiltered.length >= FILTERED_LINE_LIMIT) {
      filter_line(log, tag);
    }
  }
}

void output_log_add(struct output_log *log, const char *tag, const char *data, size_t bytes) {
  bool needs_lines = log->has_timestamps || log->filter;
  for (size_t length; log->file && bytes > 0; data += length, bytes -= length) {
    const char *end = needs_lines ? memchr(data, '\n', bytes) : NULL;
    length = end ? (size_t)(end - data) + 1 : bytes;
    add_piece(log, tag, data, length);
  }
}

void output_log_finish(struct output_log *log, const char *tag) {
  if (log->unfiltered.length > 0) {
    filter_line(log, tag);
  }
  buffer_free(&log->unfiltered);
}
