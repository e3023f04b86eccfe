// Acquires and releases the launch locks. launch_order.h explains the rules.
#include "backend/launch_order.h"

// A flag of the gate's lines: one node has released its locks, so all nodes start again.
enum { FLAG_YIELDED = 1 };

static int leader_of(const struct gate *gate) {
  int member = 0;
  while (!control_is_local(gate->member_slots[member])) {
    member++;
  }
  return member;
}

// The value that a held lock has. It identifies the gate, and its low bits are the slot of the
// gate's leader. Multi-node gates have the greatest tokens.
static uint64_t token_of(const struct gate *gate) {
  uint64_t name = (gate->key >> 11 | 1) * NODE_RANK_LIMIT;
  return (uint64_t)gate->is_multi_node << 63 | name | (uint64_t)gate->member_slots[leader_of(gate)];
}

// A lock is free if nobody holds it, or if the leader that holds it has ended.
static bool is_free_token(uint64_t holder) {
  return holder == 0 ||
         atomic_load(&control.shared->ranks[holder % NODE_RANK_LIMIT].state) != RANK_RUNNING;
}

static void release_if_leader(const struct gate *gate) {
  if (gate->member == leader_of(gate)) {
    launch_lock_release_all(gate);
  }
}

// Returns true once this node's locks are all held, or once the leader has yielded. A member that
// is not the leader has nothing to acquire.
static bool acquire_on_this_node(const struct gate *gate, struct launch_lock_state *state) {
  for (; gate->member == leader_of(gate) && state->next < control.shared->size; state->next++) {
    if (!(gate->futex_masks[state->next / 32] >> state->next % 32 & 1)) {
      continue; // the rank in this slot is not a member
    }
    _Atomic uint64_t *lock = &control.shared->ranks[state->next].launch_lock;
    uint64_t holder = atomic_load(lock);
    bool is_free = is_free_token(holder);
    if (!is_free && gate->is_multi_node && holder < token_of(gate)) {
      release_if_leader(gate);
      state->has_yielded = true;
      return true;
    }
    if (!is_free || !atomic_compare_exchange_strong(lock, &holder, token_of(gate))) {
      return false;
    }
  }
  return true;
}

bool launch_lock_acquire(struct gate *gate, struct launch_lock_state *state) {
  if (state->step == LAUNCH_LOCK_YIELDING &&
      (!state->has_yielded ||
       is_free_token(atomic_load(&control.shared->ranks[state->next].launch_lock)))) {
    state->step = LAUNCH_LOCK_RESTARTING;
    gate_publish(gate, 0, NULL);
  }
  if (state->step == LAUNCH_LOCK_RESTARTING && gate_poll(gate)) {
    *state = (struct launch_lock_state){LAUNCH_LOCK_ACQUIRING};
  }
  if (state->step == LAUNCH_LOCK_ACQUIRING && acquire_on_this_node(gate, state)) {
    state->step = LAUNCH_LOCK_REPORTING;
    gate_publish(gate, state->has_yielded ? FLAG_YIELDED : 0, NULL);
  }
  if (state->step != LAUNCH_LOCK_REPORTING || (gate->waiting && !gate_poll(gate))) {
    return false;
  }
  if (gate->flags & FLAG_YIELDED) {
    release_if_leader(gate);
    state->step = LAUNCH_LOCK_YIELDING;
  }
  return state->step == LAUNCH_LOCK_REPORTING;
}

void launch_lock_release_all(const struct gate *gate) {
  for (int member = 0; member < gate->size; member++) {
    launch_lock_release(gate, member);
  }
}

void launch_lock_release(const struct gate *gate, int member) {
  uint64_t token = token_of(gate);
  atomic_compare_exchange_strong(&gate_rank(gate, member)->launch_lock, &token, 0);
}
