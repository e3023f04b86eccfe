// Runs a library call that may never return on a worker thread, so that the rank can go on watching
// its deadlines and its peers.
#pragma once

#include "control/gate.h"

struct blocking_call {
  bool (*body)(void *argument, struct error *error);
  void *argument;
  atomic_bool running;
  bool succeeded;
  struct error error;
};

// If no thread can be started, the call has failed. `call` must stay in memory while it is running.
void blocking_call_start(struct blocking_call *call, bool (*body)(void *, struct error *),
                         void *argument);
// Like blocking_call_start, but leaves it to the engine to choose the thread. The engine finds the
// call in gate->offered_call, and passes it to one of the next two functions.
void blocking_call_offer(struct blocking_call *call, bool (*body)(void *, struct error *),
                         void *argument, struct gate *gate);
void blocking_call_run_on_worker(struct blocking_call *call);
void blocking_call_run_here(struct blocking_call *call);
// Waits for a call that is sure to end. Any thread may do so.
void blocking_call_join(struct blocking_call *call);
// Waits until `deadline` at most, and returns whether the call has ended.
bool blocking_call_wait(struct blocking_call *call, uint64_t deadline);
// Never waits, and returns false while the call runs. If the call has failed, this tells the gate.
bool blocking_call_has_succeeded(struct blocking_call *call, struct gate *gate);

// Ends the process, for a library that may still write to tensors and cannot be stopped.
_Noreturn void blocking_call_abort_process(const struct gate *gate);
// Before that, `report` is given the gate, whose failure the script will never raise.
void blocking_call_on_abort(void (*report)(const struct gate *gate));
