// A call into a library that may never return.
#include "backend/stream/errand.h"

#include "base/clock.h"
#include "base/thread.h"
#include "core/node.h"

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
