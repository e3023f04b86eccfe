// Taking turns in a library.
#include "backend/launch_order.h"

enum { FLAG_YIELDED = 1 }; // a node has given its turns up, so all start again

static int taker_of(const struct gate *gate) {
  int member = 0;
  while (!node_is_local(gate->local_ranks[member])) {
    member++;
  }
  return member;
}

// Names the gate, and in its low bits the rank that takes its turns. Gates that span nodes have the
// greatest.
static uint64_t token_of(const struct gate *gate) {
  uint64_t name = (gate->key >> 11 | 1) * NODE_RANK_LIMIT;
  return (uint64_t)gate->spans << 63 | name | (uint64_t)gate->local_ranks[taker_of(gate)];
}

static bool means_free(uint64_t holder) {
  return holder == 0 ||
         atomic_load(&node.shared->ranks[holder % NODE_RANK_LIMIT].state) != RANK_RUNNING;
}

static void give_up(const struct gate *gate) {
  if (gate->member == taker_of(gate)) {
    turn_give_all_back(gate);
  }
}

// True once this member has taken all that is up to it, or has yielded.
static bool take_own(const struct gate *gate, struct turn_taking *taking) {
  for (; gate->member == taker_of(gate) && taking->next < node.shared->size; taking->next++) {
    if (!(gate->bells[taking->next / 32] >> taking->next % 32 & 1)) {
      continue;
    }
    _Atomic uint64_t *turn = &node.shared->ranks[taking->next].device_turn;
    uint64_t holder = atomic_load(turn);
    bool is_free = means_free(holder);
    if (!is_free && gate->spans && holder < token_of(gate)) {
      give_up(gate);
      return taking->has_yielded = true;
    }
    if (!is_free || !atomic_compare_exchange_strong(turn, &holder, token_of(gate))) {
      return false;
    }
  }
  return true;
}

bool turn_take(struct gate *gate, struct turn_taking *taking) {
  if (taking->step == TURN_YIELDING &&
      (!taking->has_yielded ||
       means_free(atomic_load(&node.shared->ranks[taking->next].device_turn)))) {
    taking->step = TURN_MEETING;
    gate_publish(gate, 0, NULL);
  }
  if (taking->step == TURN_MEETING && gate_poll(gate)) {
    *taking = (struct turn_taking){TURN_TAKING};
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

void turn_give_all_back(const struct gate *gate) {
  for (int member = 0; member < gate->size; member++) {
    turn_give_back(gate, member);
  }
}

void turn_give_back(const struct gate *gate, int member) {
  uint64_t token = token_of(gate);
  atomic_compare_exchange_strong(&gate_rank(gate, member)->device_turn, &token, 0);
}
