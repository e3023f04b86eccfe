// The frame reader, on any bytes in any cutting: a frame that it accepts is written again the same.
#include <stdlib.h>
#include <string.h>

#include "base/frame.h"

static void write_again(struct frame frame) {
  const char *fields = frame.next;
  size_t length = (size_t)(frame.end - frame.next);
  struct frame numbers = frame;
  struct buffer again = {0};
  frame_begin(&again, frame.type);
  while (frame_has_field(&frame)) {
    struct field field = frame_field(&frame);
    frame_add(&again, field.data, field.length);
    frame_number(&numbers);
  }
  if (again.length != FRAME_HEADER_BYTES + length ||
      memcmp(again.data + FRAME_HEADER_BYTES, fields, length) != 0) {
    abort();
  }
  buffer_free(&again);
}

// The first byte says how much arrives at a time, and whether the link is sealed.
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
      write_again(frame);
    }
    if (status == FRAME_INCOMPLETE && frame_missing(&reader) == 0) {
      abort();
    }
  }
  buffer_free(&reader.bytes);
  return 0;
}
