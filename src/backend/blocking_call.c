// Runs a library call that may never return on a thread of its own.
#include "backend/blocking_call.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"

static void *run(void *argument) {
  struct blocking_call *call = argument;
  call->succeeded = call->body(call->argument, &call->error);
  atomic_store(&call->running, false);
  control_wake_self();
  return NULL;
}

void blocking_call_start(struct blocking_call *call, bool (*body)(void *, struct error *),
                         void *argument) {
  *call = (struct blocking_call){.body = body, .argument = argument, .running = true};
  if (!thread_start(run, call, &call->error)) {
    atomic_store(&call->running, false);
  }
}

bool blocking_call_wait(struct blocking_call *call, uint64_t deadline) {
  for (;;) {
    uint32_t generation = control_prepare_sleep();
    bool ended = !atomic_load(&call->running);
    if (ended || clock_now() >= deadline) {
      return ended;
    }
    control_sleep(generation, deadline);
  }
}

bool blocking_call_has_succeeded(struct blocking_call *call, struct gate *gate) {
  if (atomic_load(&call->running)) {
    return false;
  }
  if (!call->succeeded) {
    gate_fail_unless_died(gate, call->error.text);
  }
  return call->succeeded;
}

_Noreturn void blocking_call_abort_process(void) {
  (void)fprintf(stderr,
                "distrun: rank %d ends, since its failed collective could not be aborted "
                "within the grace period\n",
                control.self->rank);
  (void)fflush(stdout);
  _exit(1);
}
