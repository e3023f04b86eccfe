// The driver that takes a library backend's transfer through its list of phases.
#include "backend/phases.h"

_Static_assert(sizeof(struct phases_state) <= sizeof((struct transfer *)0)->state,
               "the state must fit");

static _Atomic uint64_t transfers;

uint64_t phases_count_transfers(void) { return atomic_load(&transfers); }

static struct phases_state *state_of(struct transfer *transfer) {
  return (struct phases_state *)transfer->state;
}

void phases_start(struct transfer *transfer, const struct phase *phases, size_t count) {
  atomic_fetch_add(&transfers, 1);
  phases_switch(transfer, phases, count);
}

void phases_switch(struct transfer *transfer, const struct phase *phases, size_t count) {
  *state_of(transfer) = (struct phases_state){.current = phases, .last = &phases[count - 1]};
}

static void begin_next_phase(struct gate *gate, struct transfer *transfer) {
  struct phases_state *state = state_of(transfer);
  const struct phase *next = state->current + 1;
  while (next->is_needed && !next->is_needed(gate, transfer)) {
    next++;
  }
  state->current = next;
  if (next->begin) {
    next->begin(gate, transfer);
  }
}

enum progress phases_poll(struct gate *gate, struct transfer *transfer) {
  const struct phases_state *state = state_of(transfer);
  const struct phase *phase_before = state->current;
  uint32_t sync_seq_before = gate->sync_seq;
  while (!gate->failure && (!state->current->is_done || state->current->is_done(gate, transfer))) {
    if (state->current == state->last) {
      gate->busy = false;
      return PROGRESS_DONE;
    }
    begin_next_phase(gate, transfer);
  }
  gate->busy = !gate->waiting;
  // A phase may take several synchronisations, and reaching each of them is progress.
  bool has_moved = state->current != phase_before || gate->sync_seq != sync_seq_before;
  return has_moved ? PROGRESS_SOME : PROGRESS_NONE;
}

void phases_cancel(struct gate *gate, struct transfer *transfer) {
  const struct phase *phase = state_of(transfer)->current;
  if (phase->cancel) {
    phase->cancel(gate, transfer);
  }
  gate->busy = gate->is_unchecked = false;
}

bool phases_has_passed_gate(struct gate *gate, struct transfer *transfer) {
  return gate_poll(gate);
}

struct launch_turn *phases_turn(struct transfer *transfer) {
  return &state_of(transfer)->turn;
}

bool phases_has_turn(struct gate *gate, struct transfer *transfer) {
  transfer->launch->awaits_turn = !launch_order_acquire(gate, phases_turn(transfer));
  return !transfer->launch->awaits_turn;
}
