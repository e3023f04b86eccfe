// The ring in which each rank passes its finished calls to the supervisor, for --trace.
#include "control/trace.h"

#include "base/clock.h"

bool trace_turn_on(void) {
  control.shared->trace_rings =
      control_reserve((size_t)control.shared->size * sizeof(struct trace_ring));
  return trace_is_on();
}

void trace_add(const struct trace_event *event) {
  struct trace_ring *ring = trace_ring(control.slot);
  uint64_t written = atomic_load(&ring->written);
  while (written - atomic_load(&ring->read) == TRACE_RING_EVENTS) {
    nanosleep(&(struct timespec){.tv_nsec = CLOCK_MILLISECOND}, NULL);
  }
  ring->events[written % TRACE_RING_EVENTS] = *event;
  atomic_store(&ring->written, written + 1);
}
