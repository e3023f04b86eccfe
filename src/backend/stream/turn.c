// Taking turns on the devices.
#include "backend/stream/turn.h"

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

bool turn_is_free(int local_rank) {
  return means_free(atomic_load(&node.shared->ranks[local_rank].device_turn));
}

enum turn_outcome turn_take_all(const struct gate *gate, int *next) {
  for (; gate->member == taker_of(gate) && *next < node.shared->size; ++*next) {
    if (!(gate->bells[*next / 32] >> *next % 32 & 1)) {
      continue;
    }
    _Atomic uint64_t *turn = &node.shared->ranks[*next].device_turn;
    uint64_t holder = atomic_load(turn);
    bool is_free = means_free(holder);
    if (!is_free && gate->spans && holder < token_of(gate)) {
      turn_give_up(gate);
      return TURN_YIELDED;
    }
    if (!is_free || !atomic_compare_exchange_strong(turn, &holder, token_of(gate))) {
      return TURN_WAITING;
    }
  }
  return TURN_TAKEN;
}

void turn_give_up(const struct gate *gate) {
  for (int member = 0; member < gate->size && gate->member == taker_of(gate); member++) {
    turn_give_back(gate, member);
  }
}

void turn_give_back(const struct gate *gate, int member) {
  uint64_t token = token_of(gate);
  atomic_compare_exchange_strong(&gate_rank(gate, member)->device_turn, &token, 0);
}
