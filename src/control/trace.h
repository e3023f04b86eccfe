// The calls that a rank has finished, on their way to the supervisor for --trace.
#pragma once

#include <stdatomic.h>

#include "control/control.h"

#define TRACE_RING_EVENTS 2048

struct trace_event {
  uint64_t began, ended;
  uint64_t number; // the call's number among the rank's calls
  struct call call;
  bool receiving, async;
  char failure[16]; // the kind of the call's failure, or empty
  char group[CONTROL_GROUP_NAME_BYTES];
  char location[256];
};

struct trace_ring {
  alignas(CONTROL_SPACING) _Atomic uint64_t written;
  alignas(CONTROL_SPACING) _Atomic uint64_t read;
  struct trace_event current; // the call in progress, if it has begun and not ended
  struct trace_event events[TRACE_RING_EVENTS];
};

static inline bool trace_is_on(void) { return control.shared->trace_rings != 0; }

static inline struct trace_ring *trace_ring(int slot) {
  return (struct trace_ring *)((char *)control.shared + control.shared->trace_rings) + slot;
}

// Gives every rank a ring. It must be called before any rank has started. Returns false if the
// control memory has no room.
bool trace_turn_on(void);
// Adds an event to this rank's ring. If the ring is full it waits, so that no call is lost. Only
// the script's thread may call it.
void trace_add(const struct trace_event *event);
