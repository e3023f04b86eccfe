// Taking turns on the devices.
#include "backend/stream/turn.h"

// Names the gate, and in its low bits the rank that takes its turns.
static uint64_t token_of(const struct gate *gate) {
  return (gate->key | 1) * NODE_RANK_LIMIT + (uint64_t)gate->local_ranks[0];
}

bool turn_take_all(const struct gate *gate, int *next) {
  for (; *next < node.shared->size; ++*next) {
    if (!(gate->bells[*next / 32] >> *next % 32 & 1)) {
      continue;
    }
    _Atomic uint64_t *turn = &node.shared->ranks[*next].device_turn;
    uint64_t holder = atomic_load(turn);
    bool is_free = holder == 0 ||
                   atomic_load(&node.shared->ranks[holder % NODE_RANK_LIMIT].state) != RANK_RUNNING;
    if (!is_free || !atomic_compare_exchange_strong(turn, &holder, token_of(gate))) {
      return false;
    }
  }
  return true;
}

void turn_give_back(const struct gate *gate, int member) {
  uint64_t token = token_of(gate);
  atomic_compare_exchange_strong(&gate_rank(gate, member)->device_turn, &token, 0);
}
