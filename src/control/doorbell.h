// In a job of several nodes, a rank asks its supervisor for help by writing a request to a pipe.
// No call that succeeds promptly needs one.
#pragma once

#include "control/call.h"

// What a slow wait at a gate of several nodes tells the hub. See supervisor/judge.h.
struct gate_wait {
  uint64_t sequence;
  struct call call;
  uint64_t timeout;     // in nanoseconds
  uint32_t sync_seq;    // the synchronisation that it waits for
  uint8_t is_inside;    // all members have begun the call
  uint8_t is_unchecked; // the wait is inside a library, in the call that skipped `sync_seq`
  uint8_t skips_ended;
  uint8_t is_urgent;  // a member has ended or left
  uint8_t is_overdue; // its timeout has run out
  uint8_t pauses;     // unless a late member is in a guard
};

struct doorbell_request {
  enum {
    DOORBELL_LISTENS,       // the rank in `slot` has a port
    DOORBELL_NEEDS_ADDRESS, // of the rank in `slot`
    DOORBELL_GATE_WAITS,
    DOORBELL_GATE_FAILED,
    DOORBELL_GATE_LEFT,
  } subject;
  int slot;
  uint64_t gate; // the offset of its area in the control memory
  struct gate_wait wait;
};

// Opens the pipe of the supervisor that the control memory names, and closes any earlier one.
bool doorbell_open(struct error *error);
void doorbell_ring(const struct doorbell_request *request);
