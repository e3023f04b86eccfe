// The readers of frames and messages, on any bytes that arrive in any pieces. A frame that they
// accept is written again the same, and so is a message once it has been written.
#include <stdlib.h>

#include "base/message.h"

static void check_frame(struct frame frame) {
  const char *fields = frame.next;
  size_t length = (size_t)(frame.end - frame.next);
  struct buffer again = {0};
  frame_begin(&again, frame.type);
  for (struct field field; frame_next_field(&frame, &field);) {
    frame_add(&again, field);
  }
  if (again.length != FRAME_HEADER_BYTES + length ||
      memcmp(again.data + FRAME_HEADER_BYTES, fields, length) != 0) {
    abort();
  }
  buffer_free(&again);
}

static void check_message(struct frame frame) {
  union message message;
  if (!message_read(frame, &message)) {
    return;
  }
  struct buffer first = {0};
  struct buffer second = {0};
  message_write(&message, &first);
  if (!message_read(frame_in(&first), &message)) {
    abort();
  }
  message_write(&message, &second);
  if (first.length != second.length || memcmp(first.data, second.data, first.length) != 0) {
    abort();
  }
  buffer_free(&first);
  buffer_free(&second);
}

// The first byte says how much arrives at a time, and whether the link is encrypted.
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  struct frame_reader reader = {.is_encrypted = size > 0 && data[0] & 1};
  enum frame_status status = FRAME_INCOMPLETE;
  for (size_t at = 1, step; at < size && status != FRAME_INVALID; at += step) {
    step = size_min(data[0] / 2 + 1, size - at);
    buffer_append(&reader.bytes, data + at, step);
    for (struct frame frame; (status = frame_read(&reader, &frame)) == FRAME_READY;) {
      if (reader.is_encrypted) { // no input knows the key
        abort();
      }
      check_frame(frame);
      check_message(frame);
    }
    if (status == FRAME_INCOMPLETE && frame_missing(&reader) == 0) {
      abort();
    }
  }
  buffer_free(&reader.bytes);
  return 0;
}
