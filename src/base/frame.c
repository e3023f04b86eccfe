// Reading and writing frames.
#include "base/frame.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

const char *const frame_type_names[FRAME_TYPE_COUNT + 1] = {
#define X(NAME, name) #name,
    FRAME_TYPES(X)
#undef X
};

static uint32_t load_word(const char *at) {
  uint32_t word;
  memcpy(&word, at, sizeof word);
  return le32toh(word);
}

static void store_word(char *at, size_t value) {
  uint32_t word = htole32((uint32_t)value);
  memcpy(at, &word, sizeof word);
}

static bool fields_fit(const char *next, const char *end) {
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
        version != FRAME_VERSION || type >= FRAME_TYPE_COUNT) {
      return FRAME_INVALID;
    }
    if (available - FRAME_HEADER_BYTES >= length) {
      const char *body = header + FRAME_HEADER_BYTES;
      *frame = (struct frame){(enum frame_type)type, body, body + length - tag};
      reader->consumed += FRAME_HEADER_BYTES + length;
      bool is_open =
          !tag || cipher_decrypt(&reader->cipher, header, FRAME_HEADER_BYTES, length - tag);
      return is_open && fields_fit(frame->next, frame->end) ? FRAME_READY : FRAME_INVALID;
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
  return (struct frame){(enum frame_type)(load_word(buffer->data + 4) >> 16),
                        buffer->data + FRAME_HEADER_BYTES, buffer->data + buffer->length};
}

bool frame_has_field(const struct frame *frame) { return frame->next < frame->end; }

struct field frame_field(struct frame *frame) {
  if (!frame_has_field(frame)) {
    return (struct field){"", 0};
  }
  struct field field = {frame->next + 4, load_word(frame->next)};
  frame->next = field.data + field.length + 1;
  return field;
}

long long frame_number(struct frame *frame) { return strtoll(frame_field(frame).data, NULL, 10); }

void frame_begin(struct buffer *buffer, enum frame_type type) {
  char header[FRAME_HEADER_BYTES] = {0};
  store_word(header + 4, FRAME_VERSION | (size_t)type << 16);
  buffer_append(buffer, header, sizeof header);
}

void frame_add(struct buffer *buffer, const void *data, size_t length) {
  store_word(buffer_reserve(buffer, length + 5), length);
  buffer->length += 4;
  buffer_append(buffer, data, length);
  buffer_append(buffer, "", 1);
  store_word(buffer->data, buffer->length - FRAME_HEADER_BYTES);
}

void frame_add_text(struct buffer *buffer, const char *text) {
  frame_add(buffer, text, strlen(text));
}

void frame_add_number(struct buffer *buffer, long long number) {
  char text[24];
  frame_add(buffer, text, text_format(text, sizeof text, "%lld", number));
}

void frame_add_rest(struct buffer *buffer, struct frame *source) {
  while (frame_has_field(source)) {
    struct field field = frame_field(source);
    frame_add(buffer, field.data, field.length);
  }
}

void frame_encrypt(struct buffer *buffer, struct cipher *cipher) {
  size_t bytes = buffer->length - FRAME_HEADER_BYTES;
  buffer_reserve(buffer, CIPHER_TAG_BYTES);
  buffer->length += CIPHER_TAG_BYTES;
  store_word(buffer->data, bytes + CIPHER_TAG_BYTES);
  cipher_encrypt(cipher, buffer->data, FRAME_HEADER_BYTES, bytes);
}
