// A cycle of waits is called a deadlock only on proof, and only the ranks in the cycle are named.
#include "control/deadlock.h"

#include <stdlib.h>

#include "world.h"

// The gate at which each rank waits, and the members of that gate.
static struct gate gates[WORLD_SIZE];
static int members[WORLD_SIZE][2];

// What the latest search has proven: one mask of ranks for each cycle.
static unsigned cycles[WORLD_SIZE];
static size_t cycle_count;

// `rank` tries all its work and moves nothing, as the engine reports before each sleep.
static void retry(int rank) {
  deadlock_note_blocked(world_as_owner(&gates[rank]), (struct rank_range){0});
}

// `rank` begins a call at a new gate that `peer` never reaches, and blocks in that call.
static void wait_for(int rank, int peer) {
  members[rank][0] = rank;
  members[rank][1] = peer;
  world_attach(&gates[rank], world_new_key(), members[rank], 2, 0);
  world_begin_call(&gates[rank], 8);
  retry(rank);
}

// Each rank in the mask retries as often as a proof needs.
static void retry_twice(unsigned ranks) {
  for (int rank = 0; rank < WORLD_SIZE; rank++) {
    if (ranks & RANK(rank)) {
      retry(rank);
      retry(rank);
    }
  }
}

// Some other work of `rank` moves, and then the rank blocks at the same gate again.
static void move_and_block_again(int rank) {
  world_act_as(rank);
  deadlock_note_moving();
  retry(rank);
}

static void stop(int rank) { atomic_store(&control.shared->ranks[rank].stopped_since, 1); }

static void record_cycle(const int *ranks, size_t count) {
  cycles[cycle_count] = 0;
  for (size_t i = 0; i < count; i++) {
    cycles[cycle_count] |= RANK(ranks[i]);
  }
  cycle_count++;
}

// Searches once, as the supervisor does in each tick. Returns the ranks of all proven cycles.
static unsigned search(void) {
  cycle_count = 0;
  deadlock_search(record_cycle);
  unsigned ranks = 0;
  for (size_t i = 0; i < cycle_count; i++) {
    ranks |= cycles[i];
  }
  return ranks;
}

// Searches, lets these ranks retry, and returns what a second search proves.
static unsigned search_around_retries(unsigned ranks) {
  search();
  retry_twice(ranks);
  return search();
}

static void a_cycle_is_proven_only_after_each_rank_has_retried_twice(void **state) {
  wait_for(0, 1);
  wait_for(1, 2);
  wait_for(2, 0);
  for (int i = 0; i < 5; i++) {
    assert_int_equal(search(), 0);
  }
  retry_twice(RANK(0) | RANK(2));
  assert_int_equal(search(), 0);
  retry(1); // this attempt may have begun before the first search
  assert_int_equal(search(), 0);
  retry(1);
  assert_int_equal(search(), RANK(0) | RANK(1) | RANK(2));
}

static void retries_from_before_the_cycle_was_seen_do_not_count(void **state) {
  unsigned both = RANK(0) | RANK(1);
  wait_for(0, 1);
  wait_for(1, 0);
  retry_twice(both);
  assert_int_equal(search(), 0);
  assert_int_equal(search(), 0);
  retry_twice(both);
  assert_int_equal(search(), both);
}

static void a_rank_that_moves_between_two_searches_restarts_the_proof(void **state) {
  unsigned both = RANK(0) | RANK(1);
  wait_for(0, 1);
  wait_for(1, 0);
  for (int i = 0; i < 3; i++) {
    move_and_block_again(1);
    retry_twice(both);
    assert_int_equal(search(), 0);
  }
  retry_twice(both);
  assert_int_equal(search(), both);
}

static void a_chain_that_ends_in_a_running_rank_is_no_deadlock(void **state) {
  wait_for(0, 1);
  wait_for(1, 2);
  wait_for(2, 0);
  retry_twice(RANK(2));
  world_act_as(2);
  deadlock_note_moving(); // its old wait, which would close a cycle, is still in its slot
  assert_int_equal(search_around_retries(RANK(0) | RANK(1)), 0);
  assert_int_equal(deadlock_wait_of(2)->version, 0);
}

static void a_chain_that_ends_in_a_stopped_rank_is_no_deadlock(void **state) {
  wait_for(0, 1);
  wait_for(1, 2);
  stop(2);
  assert_int_equal(search_around_retries(RANK(0) | RANK(1)), 0);
}

static void a_cycle_with_a_stopped_rank_is_proven_only_after_it_continues(void **state) {
  wait_for(0, 1);
  wait_for(1, 0);
  stop(1);
  assert_int_equal(search_around_retries(RANK(0)), 0);
  atomic_store(&control.shared->ranks[1].stopped_since, 0);
  retry_twice(RANK(1));
  assert_int_equal(search(), RANK(0) | RANK(1));
}

static void a_rank_that_has_died_is_in_no_cycle(void **state) {
  wait_for(0, 1);
  wait_for(1, 0);
  search();
  retry_twice(RANK(0) | RANK(1));
  world_set_state(1, RANK_FAILED);
  assert_int_equal(search(), 0);
}

static void a_wait_at_a_failed_gate_is_in_no_cycle(void **state) {
  wait_for(0, 1);
  wait_for(1, 0);
  struct failure *failure = gate_new_failure(&gates[1], FAILURE_TIMEOUT);
  assert_true(gate_area_fail(gates[1].area, failure));
  free(failure);
  assert_int_equal(search_around_retries(RANK(0) | RANK(1)), 0);
}

static void members_that_wait_at_one_gate_do_not_wait_for_each_other(void **state) {
  static const int ranks[] = {0, 1, 2};
  world_attach_all(gates, ranks, 3);
  for (int rank = 0; rank < 2; rank++) {
    world_begin_call(&gates[rank], 8);
    retry(rank);
  }
  assert_int_equal(search_around_retries(RANK(0) | RANK(1)), 0);
}

static void each_cycle_is_named_apart_and_without_the_ranks_behind_it(void **state) {
  wait_for(0, 1); // waits for the first cycle, but is not in it
  wait_for(1, 2);
  wait_for(2, 1);
  wait_for(3, 3); // a send to itself
  search_around_retries(RANK(0) | RANK(1) | RANK(2) | RANK(3));
  assert_int_equal(cycle_count, 2);
  assert_int_equal(cycles[0], RANK(1) | RANK(2));
  assert_int_equal(cycles[1], RANK(3));
}

static void a_proof_fails_the_gates_of_the_cycle_and_no_others(void **state) {
  wait_for(0, 1);
  wait_for(1, 2);
  wait_for(2, 1);
  search();
  retry_twice(RANK(0) | RANK(1) | RANK(2));
  deadlock_search(deadlock_fail);
  assert_false(gate_has_failed(&gates[0]));
  for (int rank = 1; rank <= 2; rank++) {
    assert_failure(&gates[rank], FAILURE_DEADLOCK, RANK(1) | RANK(2));
    gate_detach(&gates[rank], GATE_RESET);
  }
}

static void a_rank_that_has_moved_since_the_proof_is_not_failed(void **state) {
  wait_for(0, 1);
  wait_for(1, 0);
  assert_int_equal(search_around_retries(RANK(0) | RANK(1)), RANK(0) | RANK(1));
  move_and_block_again(1);
  deadlock_fail((const int[]){0, 1}, 2);
  assert_false(gate_has_failed(&gates[1]));
}

// Returns the origins of a timeout of rank 0, which has waited for rank 1.
static unsigned origins_of_timeout(void) {
  struct failure *timeout = gate_new_failure(world_as_owner(&gates[0]), FAILURE_TIMEOUT);
  failure_blame(timeout, 1);
  deadlock_add_origins(timeout, 1, NULL);
  unsigned origins = world_ranks_in(timeout, FAILURE_ORIGINS);
  free(timeout);
  return origins;
}

static void a_timeout_is_traced_to_the_end_of_the_chain_or_to_a_stopped_rank(void **state) {
  wait_for(0, 1);
  assert_int_equal(origins_of_timeout(), RANK(1));
  wait_for(1, 2);
  wait_for(2, 3);
  assert_int_equal(origins_of_timeout(), RANK(3));
  stop(2);
  assert_int_equal(origins_of_timeout(), RANK(2));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      WORLD_TEST(a_cycle_is_proven_only_after_each_rank_has_retried_twice),
      WORLD_TEST(retries_from_before_the_cycle_was_seen_do_not_count),
      WORLD_TEST(a_rank_that_moves_between_two_searches_restarts_the_proof),
      WORLD_TEST(a_chain_that_ends_in_a_running_rank_is_no_deadlock),
      WORLD_TEST(a_chain_that_ends_in_a_stopped_rank_is_no_deadlock),
      WORLD_TEST(a_cycle_with_a_stopped_rank_is_proven_only_after_it_continues),
      WORLD_TEST(a_rank_that_has_died_is_in_no_cycle),
      WORLD_TEST(a_wait_at_a_failed_gate_is_in_no_cycle),
      WORLD_TEST(members_that_wait_at_one_gate_do_not_wait_for_each_other),
      WORLD_TEST(each_cycle_is_named_apart_and_without_the_ranks_behind_it),
      WORLD_TEST(a_proof_fails_the_gates_of_the_cycle_and_no_others),
      WORLD_TEST(a_rank_that_has_moved_since_the_proof_is_not_failed),
      WORLD_TEST(a_timeout_is_traced_to_the_end_of_the_chain_or_to_a_stopped_rank),
  };
  return cmocka_run_group_tests(tests, world_create, NULL);
}
