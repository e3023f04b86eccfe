// A call into a library that may never return, made on a thread of its own.
#pragma once

#include "control/gate.h"

struct blocking_call {
  bool (*body)(void *argument, struct error *error);
  void *argument;
  atomic_bool running;
  bool succeeded;
  struct error error;
};

// An errand that cannot start has failed. It must stay in memory for as long as it is running.
void blocking_call_start(struct blocking_call *call, bool (*body)(void *, struct error *),
                         void *argument);
// Whether it has ended by `deadline`.
bool blocking_call_wait(struct blocking_call *call, uint64_t deadline);
// False while it runs. If it has failed, so does the gate.
bool blocking_call_has_succeeded(struct blocking_call *call, struct gate *gate);

// Ends the process, for a library that may still write to tensors and cannot be stopped.
_Noreturn void blocking_call_abort_process(void);
