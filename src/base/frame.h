// Frames divide a byte stream into messages. base/message.h gives their fields names and types.
//
// A frame is a 4-byte body length, a 2-byte version and a 2-byte type, all little-endian, and then
// its fields. A field is a 4-byte length, that many bytes and a NUL. On an encrypted link the
// fields are encrypted, and are followed by an authentication tag that the body length counts.
#pragma once

#include <string.h>

#include "base/cipher.h"

#define FRAME_VERSION 2
#define FRAME_HEADER_BYTES 8
// Room for the largest object (256 MiB) and what travels with it.
#define FRAME_BODY_LIMIT (272 * MIB)

// Some bytes. In a frame that has been received, a NUL follows them, so `data` is also a C string.
struct field {
  const char *data;
  size_t length;
};

static inline struct field field_of(const void *data, size_t length) {
  return (struct field){length > 0 ? data : "", length};
}

// NULL gives an empty field.
static inline struct field field_of_text(const char *text) {
  return field_of(text, text ? strlen(text) : 0);
}

static inline struct field field_of_buffer(const struct buffer *buffer) {
  return field_of(buffer->data, buffer->length);
}

// A received frame, and how far its fields have been read.
struct frame {
  unsigned type;
  const char *next;
  const char *end;
};

// The bytes that have arrived on a stream. All zeros is an empty reader.
struct frame_reader {
  struct buffer bytes;
  size_t consumed;
  size_t limit; // on the length of a body; 0 means FRAME_BODY_LIMIT
  bool is_encrypted;
  struct cipher cipher;
};

enum frame_status { FRAME_READY, FRAME_INCOMPLETE, FRAME_INVALID };

// Gives the next whole frame, whose fields stay valid until the next call.
enum frame_status frame_read(struct frame_reader *reader, struct frame *frame);
// After FRAME_INCOMPLETE: how many bytes can be read without reading into a later frame.
size_t frame_missing(const struct frame_reader *reader);
// The frame in a buffer that frame_begin has started.
struct frame frame_in(const struct buffer *buffer);
// Returns false after the last field.
bool frame_next_field(struct frame *frame, struct field *field);
// Whether these bytes are a sequence of fields, and nothing else.
bool frame_fields_are_whole(const char *next, const char *end);

// Starts a frame in an empty buffer. The buffer holds a whole frame after each frame_add.
void frame_begin(struct buffer *buffer, unsigned type);
void frame_add(struct buffer *buffer, struct field field);
// Appends a field to a sequence of fields that has no header, such as a list inside a field.
void frame_append_field(struct buffer *buffer, struct field field);
// Encrypts the finished frame in a buffer.
void frame_encrypt(struct buffer *buffer, struct cipher *cipher);
