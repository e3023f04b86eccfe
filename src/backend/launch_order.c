// Taking turns in a library.
#include "backend/launch_order.h"

enum { FLAG_YIELDED = 1 }; // a node has given its turns up, so all start again

static int taker_of(const struct gate *gate) {
  int member = 0;
  while (!control_is_local(gate->local_ranks[member])) {
    member++;
  }
  return member;
}

// Names the gate, and in its low bits the rank that takes its turns. Gates that span nodes have the
// greatest.
static uint64_t token_of(const struct gate *gate) {
  uint64_t name = (gate->key >> 11 | 1) * NODE_RANK_LIMIT;
  return (uint64_t)gate->is_multi_node << 63 | name | (uint64_t)gate->local_ranks[taker_of(gate)];
}

static bool means_free(uint64_t holder) {
  return holder == 0 ||
         atomic_load(&control.shared->ranks[holder % NODE_RANK_LIMIT].state) != RANK_RUNNING;
}

static void give_up(const struct gate *gate) {
  if (gate->member == taker_of(gate)) {
    launch_lock_release_all(gate);
  }
}

// True once this member has taken all that is up to it, or has yielded.
static bool take_own(const struct gate *gate, struct launch_lock_state *taking) {
  for (; gate->member == taker_of(gate) && taking->next < control.shared->size; taking->next++) {
    if (!(gate->futexes[taking->next / 32] >> taking->next % 32 & 1)) {
      continue;
    }
    _Atomic uint64_t *turn = &control.shared->ranks[taking->next].launch_lock;
    uint64_t holder = atomic_load(turn);
    bool is_free = means_free(holder);
    if (!is_free && gate->is_multi_node && holder < token_of(gate)) {
      give_up(gate);
      return taking->has_yielded = true;
    }
    if (!is_free || !atomic_compare_exchange_strong(turn, &holder, token_of(gate))) {
      return false;
    }
  }
  return true;
}

bool launch_lock_acquire(struct gate *gate, struct launch_lock_state *taking) {
  if (taking->step == TURN_YIELDING &&
      (!taking->has_yielded ||
       means_free(atomic_load(&control.shared->ranks[taking->next].launch_lock)))) {
    taking->step = TURN_MEETING;
    gate_publish(gate, 0, NULL);
  }
  if (taking->step == TURN_MEETING && gate_poll(gate)) {
    *taking = (struct launch_lock_state){TURN_TAKING};
  }
  if (taking->step == TURN_TAKING && take_own(gate, taking)) {
    taking->step = TURN_TELLING;
    gate_publish(gate, taking->has_yielded ? FLAG_YIELDED : 0, NULL);
  }
  if (taking->step != TURN_TELLING || (gate->waiting && !gate_poll(gate))) {
    return false;
  }
  if (gate->flags & FLAG_YIELDED) {
    give_up(gate);
    taking->step = TURN_YIELDING;
  }
  return taking->step == TURN_TELLING;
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
