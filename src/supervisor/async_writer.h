// Writes to the job's standard output and error and to its logs, in order and off the loop: a slow
// reader or disk must not keep the supervisor from seeing a death or a signal.
#pragma once

#include "base/common.h"

struct destination {
  int descriptor;
  const char *name;
  bool is_log;
  int error; // the errno of its first failed write; later bytes for it are dropped
};

struct writer_events {
  void (*on_error)(const struct destination *destination);
  void (*on_progress)(void);
};

void writer_start(struct writer_events events);
void writer_add(struct destination *destination, const char *data, size_t bytes);
// Takes a failure to write, and reports it unless the destination has failed before.
void writer_fail(struct destination *destination, int error_number);
// The bytes that are still to be written.
size_t writer_backlog(void);
// Whether that is so much that the ranks should wait for the reader.
bool writer_is_behind(void);
