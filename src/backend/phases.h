// The driver of the library backends. Such a backend describes a transfer as a list of phases, and
// the driver takes the transfer through them without ever waiting.
//
// Every list starts with a synchronisation at the gate, so a library is entered only once all
// members are known to be there with the same call. A mismatch, a deadlock or a late rank therefore
// never happens inside a library. Every list also ends with a synchronisation, so a member that
// ends before that point is known to have failed. The exception is the list for an unchecked call,
// which skips both synchronisations (see control/gate.h).
#pragma once

#include "backend/backend.h"
#include "backend/launch_order.h"

// Each function is optional. `begin` and `is_done` report a failure through gate_fail.
struct phase {
  // The phase is skipped if this returns false. The first and the last phase are never skipped.
  bool (*is_needed)(struct gate *gate, struct transfer *transfer);
  // Not called for the first phase, which the backend's `start` begins.
  void (*begin)(struct gate *gate, struct transfer *transfer);
  // Polled until it returns true. Without it, the phase is over once it has begun.
  bool (*is_done)(struct gate *gate, struct transfer *transfer);
  // Called if the transfer is cancelled during this phase.
  void (*cancel)(struct gate *gate, struct transfer *transfer);
};

// The driver keeps this at the start of transfer->state. A backend may use the rest.
struct phases_state {
  const struct phase *current, *last;
  struct launch_turn turn;
};

// Puts the transfer in the first of `count` phases.
void phases_start(struct transfer *transfer, const struct phase *phases, size_t count);
// The same for a transfer that has been started with another list.
void phases_switch(struct transfer *transfer, const struct phase *phases, size_t count);
// How many transfers this process has started on library backends.
uint64_t phases_count_transfers(void);
// A backend's `poll`.
enum progress phases_poll(struct gate *gate, struct transfer *transfer);
// Cancels the current phase. The backend must give up the transfer's turn.
void phases_cancel(struct gate *gate, struct transfer *transfer);

struct launch_turn *phases_turn(struct transfer *transfer);

// Two `is_done` functions that every list needs.
bool phases_has_passed_gate(struct gate *gate, struct transfer *transfer);
bool phases_has_turn(struct gate *gate, struct transfer *transfer);
