// A call into a library that may never return, made on a thread of its own.
#pragma once

#include <stdatomic.h>

#include "base/common.h"

struct errand {
  bool (*body)(void *argument, struct problem *problem);
  void *argument;
  atomic_bool running;
  bool succeeded;
  struct problem problem;
};

// An errand that cannot start has failed. It must stay in memory for as long as it is running.
void errand_start(struct errand *errand, bool (*body)(void *, struct problem *), void *argument);
// Whether it has ended by `deadline`.
bool errand_wait(struct errand *errand, uint64_t deadline);
