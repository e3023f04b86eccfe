// A message survives being written and read, and one that does not match its definition is refused.
#include "base/message.h"
#include "unit.h"

// message_field works offsets out from the types of the fields. They must be the compiler's.
static void finds_every_field_of_every_message(void **state) {
  union message message;
  size_t index;
#define F(TYPE, name) assert_ptr_equal(message_field(&message, index++), &own->name);
#define M(CONSTANT, member, checks)                                                                \
  {                                                                                                \
    const struct message_##member *own = &message.member;                                          \
    message.type = MESSAGE_##CONSTANT;                                                             \
    index = 0;                                                                                     \
    checks;                                                                                        \
    assert_null(message_definitions[own->type].fields[index].name);                                \
    assert_true(index <= MESSAGE_FIELD_LIMIT);                                                     \
  }
  MESSAGE_TYPES(M, F)
}

static void keeps_its_fields(void **state) {
  struct buffer variables = {0};
  frame_append_field(&variables, field_of_text("A=1"));
  frame_append_field(&variables, field_of_text(""));
  struct buffer frame = {0};
  struct field none = field_of_text(NULL);
  message_write(
      MESSAGE(start_rank, .arguments = none, .variables = field_of_buffer(&variables),
              .cpus = field_of(((int[]){3, 70000}), 8), .starter = none, .inherits_input = false,
              .gets_relayed_input = false, .may_use_terminal = false, .needs_terminal = false,
              .shows_stdout = true, .shows_stderr = false, .stdout_tag = none, .stderr_tag = none,
              .stdout_log = field_of_text("rank-0.log"), .stderr_log = none, .error_file = none),
      &frame);
  union message message;
  assert_true(message_read(frame_in(&frame), &message));
  assert_int_equal(message.type, MESSAGE_START_RANK);
  assert_true(message.start_rank.shows_stdout);
  assert_false(message.start_rank.shows_stderr);
  assert_string_equal(message.start_rank.stdout_log.data, "rank-0.log");
  assert_int_equal(message_integer_count(message.start_rank.cpus), 2);
  assert_int_equal(message_integer_at(message.start_rank.cpus, 1), 70000);
  struct field string;
  assert_true(message_next_string(&message.start_rank.variables, &string));
  assert_string_equal(string.data, "A=1");
  assert_true(message_next_string(&message.start_rank.variables, &string));
  assert_string_equal(string.data, "");
  assert_false(message_next_string(&message.start_rank.variables, &string));
  buffer_free(&frame);
  buffer_free(&variables);
}

// The fields end with NULL.
static bool is_accepted(unsigned type, const char *const *fields) {
  struct buffer frame = {0};
  frame_begin(&frame, type);
  for (; *fields; fields++) {
    frame_add(&frame, field_of_text(*fields));
  }
  bool accepted = message_read(frame_in(&frame), &(union message){0});
  buffer_free(&frame);
  return accepted;
}
#define IS_ACCEPTED(type, ...) is_accepted(type, (const char *[]){__VA_ARGS__, NULL})

static void refuses_what_does_not_match(void **state) {
  assert_true(IS_ACCEPTED(MESSAGE_SIGNAL, "10", "-1"));
  assert_false(IS_ACCEPTED(MESSAGE_SIGNAL, "10"));
  assert_false(IS_ACCEPTED(MESSAGE_SIGNAL, "10", "-1", "0"));
  assert_false(IS_ACCEPTED(MESSAGE_SIGNAL, "", "-1"));
  assert_false(IS_ACCEPTED(MESSAGE_SIGNAL, "10x", "-1"));
  assert_false(IS_ACCEPTED(MESSAGE_SIGNAL, "10", "-2"));
  assert_false(IS_ACCEPTED(MESSAGE_SUSPEND, "2"));
  assert_false(IS_ACCEPTED(MESSAGE_DEADLOCK, "12345"));
  assert_false(IS_ACCEPTED(MESSAGE_INVENTORY, ""));
  assert_false(IS_ACCEPTED(MESSAGE_PROGRAM, "1", "no list", ""));
  assert_false(IS_ACCEPTED(MESSAGE_TYPE_COUNT, "1"));
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(finds_every_field_of_every_message),
                                     cmocka_unit_test(keeps_its_fields),
                                     cmocka_unit_test(refuses_what_does_not_match)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
