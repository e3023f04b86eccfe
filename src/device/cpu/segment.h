// A segment is a mapped range of this process's heap file, a memfd. The caller must hold the lock
// of heap.c.
#pragma once

#include <sys/queue.h>

#include "base/common.h"

// How much freed memory is kept for reuse. The rest goes back to the system.
#define SEGMENT_CACHE_BYTES (128 * MIB)

struct segment {
  TAILQ_ENTRY(segment) by_offset, by_age;
  char *data;
  size_t bytes;
  uint64_t offset;
};

// With `commit`, the pages are allocated now, so that running out of memory is an error here and
// not an out-of-memory kill later.
struct segment *segment_acquire(size_t bytes, bool commit, struct error *error);
void segment_release(struct segment *segment);

// The heap file, or -1 before the first segment. It never shrinks, so a reader never gets SIGBUS.
int segment_descriptor(void);
