// A call that waits at a gate fails when a member will never arrive, or when its time is up.
#include "core/watchdog.h"

#include "core/group.h"

#include "base/clock.h"
#include "world.h"

// The watchdog takes the time as an argument, so these tests choose it.
#define BEGAN CLOCK_SECOND
#define TIMEOUT (10 * CLOCK_SECOND)

enum { MEMBERS = 3 };
static const int ranks[MEMBERS] = {4, 2, 5};

// Member 0 waits in `request`, at the gate of `queue`. `peers[i]` is the view of member i, from 1.
static struct request request;
static struct call_queue queue;
static struct group group;
static struct gate peers[MEMBERS];

static void begin_waiting(void) {
  uint64_t key = world_new_key();
  for (int member = 1; member < MEMBERS; member++) {
    world_attach(&peers[member], key, ranks, MEMBERS, member);
  }
  gate_detach(&queue.gate, GATE_DROPPED); // frees the failure of the test before
  world_attach(&queue.gate, key, ranks, MEMBERS, 0);
  world_begin_call(&queue.gate, 8);
  request = (struct request){.group = &group,
                             .queue = &queue,
                             .timeout = TIMEOUT,
                             .timeout_pauses = true,
                             .waiting_since = BEGAN};
}

// Runs the watchdog at the time `now`, and returns whether the call has failed.
static bool fails_at(uint64_t now) {
  world_as_owner(&queue.gate);
  watchdog_check_request(&request, now);
  return queue.gate.failure != NULL;
}

static void a_timeout_blames_only_the_members_that_have_not_arrived(void **state) {
  begin_waiting();
  world_begin_call(&peers[1], 8);
  assert_false(fails_at(BEGAN + TIMEOUT - 1));
  assert_true(fails_at(BEGAN + TIMEOUT));
  assert_failure(&queue.gate, FAILURE_TIMEOUT, RANK(5));
  assert_failure(&peers[1], FAILURE_TIMEOUT, RANK(5));
  gate_detach(&peers[1], GATE_DROPPED);
}

static void a_member_that_has_exited_is_blamed_at_once_and_not_the_late_ones(void **state) {
  begin_waiting();
  world_set_state(ranks[2], RANK_EXITED);
  assert_true(fails_at(BEGAN));
  assert_failure(&queue.gate, FAILURE_PEER_EXITED, RANK(5));
}

static void a_member_that_has_failed_hides_one_that_has_exited(void **state) {
  begin_waiting();
  world_set_state(ranks[1], RANK_FAILED);
  world_set_state(ranks[2], RANK_EXITED);
  assert_true(fails_at(BEGAN));
  assert_failure(&queue.gate, FAILURE_PEER_FAILED, RANK(2));
}

static void a_member_that_arrived_before_it_exited_fails_nothing(void **state) {
  begin_waiting();
  world_begin_call(&peers[2], 8);
  world_set_state(ranks[2], RANK_EXITED);
  assert_false(fails_at(BEGAN));
}

static void a_member_that_has_freed_the_group_counts_as_exited(void **state) {
  begin_waiting();
  gate_detach(world_as_owner(&peers[1]), GATE_FREED);
  assert_true(fails_at(BEGAN));
  assert_failure(&queue.gate, FAILURE_PEER_EXITED, RANK(2));
}

static void a_member_that_has_reset_the_group_causes_a_mismatch(void **state) {
  begin_waiting();
  gate_detach(world_as_owner(&peers[1]), GATE_RESET);
  assert_true(fails_at(BEGAN));
  assert_failure(&queue.gate, FAILURE_MISMATCH, RANK(2));
}

static void a_member_whose_group_was_collected_is_only_late(void **state) {
  begin_waiting();
  gate_detach(world_as_owner(&peers[1]), GATE_DROPPED);
  assert_false(fails_at(BEGAN));
}

static void the_default_timeout_counts_from_the_end_of_a_late_members_guard(void **state) {
  begin_waiting();
  _Atomic uint64_t *guard_until = &control.shared->ranks[ranks[1]].guard_until;
  uint64_t guard_end = BEGAN + 5 * TIMEOUT;
  atomic_store(guard_until, CLOCK_NEVER);
  assert_false(fails_at(guard_end));
  atomic_store(guard_until, guard_end);
  assert_false(fails_at(guard_end + TIMEOUT - 1));
  assert_true(fails_at(guard_end + TIMEOUT));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      WORLD_TEST(a_timeout_blames_only_the_members_that_have_not_arrived),
      WORLD_TEST(a_member_that_has_exited_is_blamed_at_once_and_not_the_late_ones),
      WORLD_TEST(a_member_that_has_failed_hides_one_that_has_exited),
      WORLD_TEST(a_member_that_arrived_before_it_exited_fails_nothing),
      WORLD_TEST(a_member_that_has_freed_the_group_counts_as_exited),
      WORLD_TEST(a_member_that_has_reset_the_group_causes_a_mismatch),
      WORLD_TEST(a_member_whose_group_was_collected_is_only_late),
      WORLD_TEST(the_default_timeout_counts_from_the_end_of_a_late_members_guard),
  };
  return cmocka_run_group_tests(tests, world_create, NULL);
}
