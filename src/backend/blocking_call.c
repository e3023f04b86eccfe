// A call into a library that may never return.
#include "backend/blocking_call.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"

static void *run(void *argument) {
  struct errand *errand = argument;
  errand->succeeded = errand->body(errand->argument, &errand->problem);
  atomic_store(&errand->running, false);
  node_wake_self();
  return NULL;
}

void errand_start(struct errand *errand, bool (*body)(void *, struct problem *), void *argument) {
  *errand = (struct errand){.body = body, .argument = argument, .running = true};
  if (!thread_start(run, errand, &errand->problem)) {
    atomic_store(&errand->running, false);
  }
}

bool errand_wait(struct errand *errand, uint64_t deadline) {
  for (;;) {
    uint32_t ticket = node_take_ticket();
    bool ended = !atomic_load(&errand->running);
    if (ended || clock_now() >= deadline) {
      return ended;
    }
    node_sleep(ticket, deadline);
  }
}

bool errand_has_succeeded(struct errand *errand, struct gate *gate) {
  if (atomic_load(&errand->running)) {
    return false;
  }
  if (!errand->succeeded) {
    gate_fail_unless_died(gate, errand->problem.text);
  }
  return errand->succeeded;
}

_Noreturn void errand_give_up(void) {
  (void)fprintf(stderr,
                "distrun: rank %d ends, since its failed collective could not be aborted "
                "within the grace period\n",
                node.self->rank);
  (void)fflush(stdout);
  _exit(1);
}
