// A call into a library that may never return, made on a thread of its own.
#pragma once

#include "control/gate.h"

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
// False while it runs. If it has failed, so does the gate.
bool errand_has_succeeded(struct errand *errand, struct gate *gate);

// Ends the process, for a library that may still write to tensors and cannot be stopped.
_Noreturn void errand_give_up(void);
