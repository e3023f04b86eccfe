// A world of several ranks inside one test process, on real control memory.
//
// No function of a gate blocks, so one process can act as each rank in turn. A test thus decides
// the exact order of all steps, and needs no sleep.
#pragma once

#include <unistd.h>

#include "control/deadlock.h"
#include "unit.h"

#define WORLD_SIZE 6

// A set of world ranks is a mask with one bit for each rank.
#define RANK(rank) (1U << (rank))

// Makes the control memory. All ranks are on one node, so the slot of a rank equals its rank.
static inline int world_create(void **state) {
  struct control_layout layout = {.world_size = WORLD_SIZE, .usable_cores = 1};
  int descriptor = control_create(&layout, &(struct error){0});
  return descriptor < 0 ? -1 : close(descriptor);
}

// Makes this process act as `rank` from now on.
static inline void world_act_as(int rank) {
  control.slot = rank;
  control.self = &control.shared->ranks[rank];
}

// Makes every rank a running rank that waits for nothing.
static inline int world_reset(void **state) {
  for (int rank = 0; rank < WORLD_SIZE; rank++) {
    world_act_as(rank);
    deadlock_note_moving();
    atomic_store(&control.self->state, RANK_RUNNING);
    atomic_store(&control.self->stopped_since, 0);
    atomic_store(&control.self->guard_until, 0);
  }
  return 0;
}

#define WORLD_TEST(function) cmocka_unit_test_setup(function, world_reset)

static inline void world_set_state(int rank, enum rank_state state) {
  atomic_store(&control.shared->ranks[rank].state, (int)state);
}

// Returns a key that no gate has had yet.
static inline uint64_t world_new_key(void) {
  static uint64_t last_key;
  return ++last_key;
}

// Makes this process act as the rank that owns `gate`, and returns `gate`.
static inline struct gate *world_as_owner(struct gate *gate) {
  world_act_as(gate->member_slots[gate->member]);
  return gate;
}

// Sets up and attaches the view that one member has of the gate with this key. `ranks` lists the
// members, and must outlive the gate.
static inline void world_attach(struct gate *gate, uint64_t key, const int *ranks, int size,
                                int member) {
  *gate = (struct gate){.key = key,
                        .size = size,
                        .member = member,
                        .member_slots = ranks,
                        .buffer_bytes = GATE_CHANNEL_BUFFER_BYTES};
  assert_true(gate_attach(world_as_owner(gate)));
}

// Attaches every member to a new gate. `gates[i]` becomes the view of member i.
static inline void world_attach_all(struct gate *gates, const int *ranks, int size) {
  uint64_t key = world_new_key();
  for (int member = 0; member < size; member++) {
    world_attach(&gates[member], key, ranks, size, member);
  }
}

static inline void world_detach_all(struct gate *gates, int size) {
  for (int member = 0; member < size; member++) {
    gate_detach(world_as_owner(&gates[member]), GATE_DROPPED);
  }
}

// The owner of `gate` begins its next call, which is an all_reduce of `count` elements.
static inline void world_begin_call(struct gate *gate, uint64_t count) {
  gate->sequence++;
  gate->call = (struct call){.name = CALL_ALL_REDUCE, .count = count};
  gate_publish(world_as_owner(gate), 0, &gate->call);
}

// Returns one of a failure's sets of ranks as a mask.
static inline unsigned world_ranks_in(const struct failure *failure, enum failure_set set) {
  unsigned ranks = 0;
  for (int rank = 0; rank < WORLD_SIZE; rank++) {
    if (failure_has(failure, set, rank)) {
      ranks |= RANK(rank);
    }
  }
  return ranks;
}

// Asserts that the owner of `gate` sees a failure of this kind, which blames exactly `culprits`.
#define assert_failure(gate, expected_kind, culprits)                                              \
  do {                                                                                             \
    assert_true(gate_has_failed(world_as_owner(gate)));                                            \
    assert_int_equal((gate)->failure->kind, expected_kind);                                        \
    assert_int_equal(world_ranks_in((gate)->failure, FAILURE_CULPRITS), culprits);                 \
  } while (0)
