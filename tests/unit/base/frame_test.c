// Frames survive any cutting of the stream, and damaged ones are refused.
#include "base/frame.h"
#include "unit.h"

static struct buffer sample(void) {
  struct buffer frame = {0};
  frame_begin(&frame, 9);
  frame_add(&frame, field_of_text("-7"));
  frame_add(&frame, field_of("a\0b", 3));
  frame_add(&frame, field_of_text(NULL));
  return frame;
}

static void arrives_byte_by_byte(void **state) {
  struct buffer sent = sample();
  struct frame_reader reader = {0};
  struct frame frame;
  for (size_t i = 0; i < 2 * sent.length; i++) {
    assert_int_equal(frame_read(&reader, &frame), FRAME_INCOMPLETE);
    buffer_append(&reader.bytes, sent.data + i % sent.length, 1);
    if ((i + 1) % sent.length == 0) {
      assert_int_equal(frame_read(&reader, &frame), FRAME_READY);
      struct field field;
      assert_int_equal(frame.type, 9);
      assert_true(frame_next_field(&frame, &field));
      assert_string_equal(field.data, "-7");
      assert_true(frame_next_field(&frame, &field));
      assert_memory_equal(field.data, "a\0b", 4);
      assert_true(frame_next_field(&frame, &field));
      assert_int_equal(field.length, 0);
      assert_false(frame_next_field(&frame, &field));
    }
  }
  buffer_free(&reader.bytes);
  buffer_free(&sent);
}

static void refuses_damage(void **state) {
  // The length's top byte, the version, a field's length and a field's NUL. message_test.c has the
  // type.
  static const size_t places[] = {3, 4, 8, 14};
  for (size_t i = 0; i < LENGTH(places); i++) {
    struct frame_reader reader = {.bytes = sample()};
    reader.bytes.data[places[i]] = 0x7f;
    assert_int_equal(frame_read(&reader, &(struct frame){0}), FRAME_INVALID);
    buffer_free(&reader.bytes);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(arrives_byte_by_byte),
                                     cmocka_unit_test(refuses_damage)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
