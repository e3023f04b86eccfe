// Reading and writing frames.
#include "base/frame.h"

#include <endian.h>

static uint32_t load_word(const char *at) {
  uint32_t word;
  memcpy(&word, at, sizeof word);
  return le32toh(word);
}

static void store_word(char *at, size_t value) {
  uint32_t word = htole32((uint32_t)value);
  memcpy(at, &word, sizeof word);
}

bool frame_fields_are_whole(const char *next, const char *end) {
  while (next < end) {
    size_t left = (size_t)(end - next);
    if (left < 5 || load_word(next) > left - 5) {
      return false;
    }
    next += 4 + (size_t)load_word(next);
    if (*next++ != '\0') {
      return false;
    }
  }
  return true;
}

enum frame_status frame_read(struct frame_reader *reader, struct frame *frame) {
  size_t available = reader->bytes.length - reader->consumed;
  if (available >= FRAME_HEADER_BYTES) {
    char *header = reader->bytes.data + reader->consumed;
    size_t length = load_word(header);
    uint32_t version = load_word(header + 4) & 0xffff;
    uint32_t type = load_word(header + 4) >> 16;
    size_t tag = reader->is_encrypted ? CIPHER_TAG_BYTES : 0;
    if (length > (reader->limit ? reader->limit : FRAME_BODY_LIMIT) || length < tag ||
        version != FRAME_VERSION) {
      return FRAME_INVALID;
    }
    if (available - FRAME_HEADER_BYTES >= length) {
      const char *body = header + FRAME_HEADER_BYTES;
      *frame = (struct frame){type, body, body + length - tag};
      reader->consumed += FRAME_HEADER_BYTES + length;
      bool is_authentic =
          !tag || cipher_decrypt(&reader->cipher, header, FRAME_HEADER_BYTES, length - tag);
      return is_authentic && frame_fields_are_whole(frame->next, frame->end) ? FRAME_READY
                                                                             : FRAME_INVALID;
    }
  }
  buffer_drop_front(&reader->bytes, reader->consumed);
  reader->consumed = 0;
  return FRAME_INCOMPLETE;
}

size_t frame_missing(const struct frame_reader *reader) {
  const struct buffer *bytes = &reader->bytes;
  size_t body = bytes->length < FRAME_HEADER_BYTES ? 0 : load_word(bytes->data);
  return FRAME_HEADER_BYTES + body - bytes->length;
}

struct frame frame_in(const struct buffer *buffer) {
  return (struct frame){load_word(buffer->data + 4) >> 16, buffer->data + FRAME_HEADER_BYTES,
                        buffer->data + buffer->length};
}

bool frame_next_field(struct frame *frame, struct field *field) {
  if (frame->next >= frame->end) {
    return false;
  }
  *field = (struct field){frame->next + 4, load_word(frame->next)};
  frame->next = field->data + field->length + 1;
  return true;
}

void frame_begin(struct buffer *buffer, unsigned type) {
  char header[FRAME_HEADER_BYTES] = {0};
  store_word(header + 4, FRAME_VERSION | (size_t)type << 16);
  buffer_append(buffer, header, sizeof header);
}

void frame_append_field(struct buffer *buffer, struct field field) {
  store_word(buffer_reserve(buffer, field.length + 5), field.length);
  buffer->length += 4;
  buffer_append(buffer, field.data, field.length);
  buffer_append(buffer, "", 1);
}

void frame_add(struct buffer *buffer, struct field field) {
  frame_append_field(buffer, field);
  store_word(buffer->data, buffer->length - FRAME_HEADER_BYTES);
}

void frame_encrypt(struct buffer *buffer, struct cipher *cipher) {
  size_t bytes = buffer->length - FRAME_HEADER_BYTES;
  buffer_reserve(buffer, CIPHER_TAG_BYTES);
  buffer->length += CIPHER_TAG_BYTES;
  store_word(buffer->data, bytes + CIPHER_TAG_BYTES);
  cipher_encrypt(cipher, buffer->data, FRAME_HEADER_BYTES, bytes);
}
