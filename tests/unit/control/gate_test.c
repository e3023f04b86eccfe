// The members of a gate pass only together and with the same call, and all see the same failure.
#include "control/gate.h"
#include "world.h"

// The members are out of rank order, so that a member's index cannot pass for its world rank.
static const int ranks[] = {4, 2, 5, 0, 1};

static bool passes(struct gate *gate) { return gate_poll(world_as_owner(gate)); }

static void nobody_passes_until_all_have_arrived(void **state) {
  struct gate gates[3];
  world_attach_all(gates, ranks, 3);
  for (int call = 1; call <= 5; call++) { // so that each of the two lines is used again
    world_begin_call(&gates[0], 8);
    world_begin_call(&gates[1], 8);
    assert_false(passes(&gates[0]));
    assert_false(passes(&gates[1]));
    world_begin_call(&gates[2], 8);
    for (int member = 0; member < 3; member++) {
      assert_true(passes(&gates[member]));
    }
  }
  world_detach_all(gates, 3);
}

static void data_stays_readable_while_its_writer_is_one_step_ahead(void **state) {
  struct gate gates[2];
  world_attach_all(gates, ranks, 2);
  *gate_next_payload(&gates[0]) = 'p';
  *gate_next_buffer(&gates[0]) = 'b';
  world_begin_call(&gates[0], 8);
  world_begin_call(&gates[1], 8);
  assert_true(passes(&gates[0]));

  *gate_next_payload(&gates[0]) = 'x';
  *gate_next_buffer(&gates[0]) = 'x';
  world_begin_call(&gates[0], 9);
  assert_true(passes(&gates[1]));
  assert_int_equal(*gate_line(&gates[1], 0)->payload, 'p');
  assert_int_equal(*gate_buffer(&gates[1], 0), 'b');
  world_detach_all(gates, 2);
}

static void every_member_gets_the_flags_of_all(void **state) {
  struct gate gates[3];
  world_attach_all(gates, ranks, 3);
  for (int member = 0; member < 3; member++) {
    gate_publish(world_as_owner(&gates[member]), 1U << member, NULL);
  }
  for (int member = 0; member < 3; member++) {
    assert_true(passes(&gates[member]));
    assert_int_equal(gates[member].flags, 7);
  }
  world_detach_all(gates, 3);
}

static void only_the_last_member_to_arrive_wakes_a_sleeper(void **state) {
  struct gate gates[3];
  world_attach_all(gates, ranks, 3);
  world_begin_call(&gates[0], 8);
  uint32_t generation = control_prepare_sleep();
  world_begin_call(&gates[1], 8);
  assert_int_equal(atomic_load(&control.shared->futexes[0].generation), generation);
  world_begin_call(&gates[2], 8);
  assert_int_not_equal(atomic_load(&control.shared->futexes[0].generation), generation);
  world_detach_all(gates, 3);
}

static void a_mismatch_blames_the_minority_or_all_on_a_tie(void **state) {
  static const struct {
    int size;
    unsigned counts[5]; // what each member passes to its all_reduce
    unsigned culprits;
  } cases[] = {
      {3, {8, 8, 9}, RANK(5)},
      {3, {9, 8, 8}, RANK(4)},
      {5, {9, 8, 9, 8, 8}, RANK(4) | RANK(5)},
      {4, {7, 9, 8, 8}, RANK(4) | RANK(2)}, // the commonest call needs no absolute majority
      {2, {8, 9}, RANK(4) | RANK(2)},
      {5, {8, 8, 9, 9, 7}, RANK(4) | RANK(2) | RANK(5) | RANK(0) | RANK(1)},
  };
  for (size_t i = 0; i < LENGTH(cases); i++) {
    struct gate gates[5];
    int size = cases[i].size;
    world_attach_all(gates, ranks, size);
    for (int member = 0; member < size; member++) {
      world_begin_call(&gates[member], cases[i].counts[member]);
    }
    for (int member = 0; member < size; member++) {
      assert_false(passes(&gates[member]));
      assert_failure(&gates[member], FAILURE_MISMATCH, cases[i].culprits);
      assert_int_equal(failure_calls(gates[member].failure)[member].count, cases[i].counts[member]);
    }
    world_detach_all(gates, size);
  }
}

static void a_failure_applies_only_from_its_call_on(void **state) {
  struct gate gates[2];
  world_attach_all(gates, ranks, 2);
  world_begin_call(&gates[0], 8);
  world_begin_call(&gates[1], 8);
  assert_true(passes(&gates[0]));
  world_begin_call(&gates[0], 8);
  gate_fail_here(&gates[0], FAILURE_INTERRUPTED, "gave up");

  // Member 1 is still in call 1, which succeeds. Its call 2 fails, although both have arrived.
  assert_true(passes(&gates[1]));
  assert_false(gate_has_failed(&gates[1]));
  world_begin_call(&gates[1], 8);
  assert_false(passes(&gates[1]));
  assert_failure(&gates[1], FAILURE_INTERRUPTED, RANK(4));
  assert_int_equal(gates[1].failure->sequence, 2);
  world_detach_all(gates, 2);
}

static void the_first_failure_is_the_one_that_all_see(void **state) {
  struct gate gates[3];
  world_attach_all(gates, ranks, 3);
  for (int member = 0; member < 3; member++) {
    world_begin_call(&gates[member], 8);
  }
  gate_fail_here(world_as_owner(&gates[1]), FAILURE_BACKEND, "first");
  gate_fail_here(world_as_owner(&gates[2]), FAILURE_INTERRUPTED, "second");
  for (int member = 0; member < 3; member++) {
    assert_failure(&gates[member], FAILURE_BACKEND, RANK(2));
    assert_string_equal(gates[member].failure->detail.text, "first");
  }
  world_detach_all(gates, 3);
}

static void only_a_shrink_passes_without_a_member_that_has_ended(void **state) {
  struct gate gates[3];
  world_attach_all(gates, ranks, 3);
  gates[0].skips_ended = true;
  world_begin_call(&gates[0], 8);
  world_begin_call(&gates[1], 8);
  assert_false(passes(&gates[0])); // member 2 is only late so far
  world_set_state(ranks[2], RANK_EXITED);
  assert_true(passes(&gates[0]));
  assert_false(passes(&gates[1]));
  world_detach_all(gates, 3);
}

static void a_backend_error_is_blamed_on_a_member_that_has_died(void **state) {
  struct gate gates[3];
  world_attach_all(gates, ranks, 3);
  world_set_state(ranks[2], RANK_FAILED);
  world_begin_call(&gates[0], 8);
  gate_fail_unless_died(&gates[0], "connection reset");
  assert_failure(&gates[0], FAILURE_PEER_FAILED, RANK(5));
  world_detach_all(gates, 3);
}

static void members_find_their_gate_by_its_key(void **state) {
  // These two keys fall into the same bucket of the table.
  uint64_t key = world_new_key();
  uint64_t other_key = key + LENGTH(control.shared->gates.buckets);
  struct gate gates[2];
  struct gate others[2];
  for (int member = 0; member < 2; member++) {
    world_attach(&gates[member], key, ranks, 2, member);
    world_attach(&others[member], other_key, ranks, 2, member);
  }
  assert_ptr_equal(gates[0].area, gates[1].area);
  assert_ptr_equal(others[0].area, others[1].area);

  world_begin_call(&gates[0], 8);
  world_begin_call(&others[1], 8);
  assert_false(passes(&gates[0]));
  world_begin_call(&gates[1], 8);
  assert_true(passes(&gates[0]));
  world_detach_all(gates, 2);
  world_detach_all(others, 2);
}

static void an_area_is_kept_for_a_member_that_has_not_attached_yet(void **state) {
  uint64_t key = world_new_key();
  struct gate gates[2];
  world_attach(&gates[0], key, ranks, 2, 0);
  world_begin_call(&gates[0], 8);
  gate_fail_here(&gates[0], FAILURE_INTERRUPTED, "gave up");
  gate_detach(&gates[0], GATE_RESET);

  world_attach(&gates[1], key, ranks, 2, 1);
  world_begin_call(&gates[1], 8);
  assert_failure(&gates[1], FAILURE_INTERRUPTED, RANK(4));
  gate_detach(&gates[1], GATE_RESET);
}

static void an_area_that_all_have_left_is_cleared_and_used_again(void **state) {
  struct gate gates[2];
  world_attach_all(gates, ranks, 2);
  const struct gate_area *first_area = gates[0].area;
  world_begin_call(&gates[1], 8);
  gate_fail_here(&gates[1], FAILURE_INTERRUPTED, "gave up");
  world_detach_all(gates, 2);

  world_attach_all(gates, ranks, 2);
  assert_ptr_equal(gates[0].area, first_area);
  world_begin_call(&gates[0], 8);
  assert_false(passes(&gates[0]));
  world_begin_call(&gates[1], 8);
  assert_true(passes(&gates[0]));
  world_detach_all(gates, 2);
}

static void attaching_does_not_wait_for_the_lock_of_the_table(void **state) {
  struct gate gate = {.key = world_new_key(), .size = 1, .member_slots = ranks};
  assert_true(gate_area_try_lock());
  bool attached = gate_attach(world_as_owner(&gate));
  gate_area_unlock();
  assert_false(attached);
  assert_null(gate.failure);
  assert_true(gate_attach(&gate));
  gate_detach(&gate, GATE_DROPPED);
}

static void a_gate_that_does_not_fit_in_the_control_memory_fails(void **state) {
  struct gate gate = {.key = world_new_key(),
                      .size = 1,
                      .member_slots = ranks,
                      .buffer_bytes = control.shared->bytes / 2};
  assert_false(gate_attach(world_as_owner(&gate)));
  assert_failure(&gate, FAILURE_BACKEND, RANK(4));
  gate_detach(&gate, GATE_DROPPED);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      WORLD_TEST(nobody_passes_until_all_have_arrived),
      WORLD_TEST(data_stays_readable_while_its_writer_is_one_step_ahead),
      WORLD_TEST(every_member_gets_the_flags_of_all),
      WORLD_TEST(only_the_last_member_to_arrive_wakes_a_sleeper),
      WORLD_TEST(a_mismatch_blames_the_minority_or_all_on_a_tie),
      WORLD_TEST(a_failure_applies_only_from_its_call_on),
      WORLD_TEST(the_first_failure_is_the_one_that_all_see),
      WORLD_TEST(only_a_shrink_passes_without_a_member_that_has_ended),
      WORLD_TEST(a_backend_error_is_blamed_on_a_member_that_has_died),
      WORLD_TEST(members_find_their_gate_by_its_key),
      WORLD_TEST(an_area_is_kept_for_a_member_that_has_not_attached_yet),
      WORLD_TEST(an_area_that_all_have_left_is_cleared_and_used_again),
      WORLD_TEST(attaching_does_not_wait_for_the_lock_of_the_table),
      WORLD_TEST(a_gate_that_does_not_fit_in_the_control_memory_fails),
  };
  return cmocka_run_group_tests(tests, world_create, NULL);
}
