// Copies what the ranks write to their log files, and to the files of torchrun's line filters.
#pragma once

#include "base/message.h"
#include "supervisor/async_writer.h"

// The length of a timestamp, with the space after it.
#define OUTPUT_TIMESTAMP_LENGTH 24

// How far one stream of a rank has been logged.
struct output_log {
  struct destination *file;           // or NULL
  const struct output_filter *filter; // or NULL
  bool has_timestamps, is_inside_line;
  struct buffer unfiltered; // the start of a line that the filter has not seen yet
};

// The local time, like "2026-01-31 12:00:00.123 ". It is valid until the next call.
const char *output_log_timestamp(void);

// Opens a file for appending. It returns NULL if that fails, unless the disk is full. That is
// reported in the same way as a write that fails.
struct destination *output_log_open(const char *path, struct error *error);

bool output_log_set_filter(const struct message_output_filter *settings, struct error *error);
// The filter for the descriptor 1 or 2, or NULL.
const struct output_filter *output_log_filter_of(int standard);

// The filter's file gets `tag` before each line.
void output_log_add(struct output_log *log, const char *tag, const char *data, size_t bytes);
void output_log_finish(struct output_log *log, const char *tag);
