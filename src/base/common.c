// Small helpers that every layer uses.
#include "base/common.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool error_set(struct error *error, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(error->text, sizeof error->text, format, arguments);
  va_end(arguments);
  return false;
}

size_t text_format(char *text, size_t capacity, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(text, capacity, format, arguments);
  va_end(arguments);
  return length < 0 ? 0 : size_min((size_t)length, capacity - 1);
}

// The length of the character at the start of `bytes`, or 0 if it is malformed.
static size_t utf8_length(const unsigned char *bytes, size_t left) {
  // The least code point that needs each length. A smaller one is an overlong encoding.
  static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
  if (bytes[0] < 0x80) {
    return 1;
  }
  if (bytes[0] < 0xc0 || bytes[0] >= 0xf8) {
    return 0;
  }
  size_t length = 2;
  if (bytes[0] >= 0xf0) {
    length = 4;
  } else if (bytes[0] >= 0xe0) {
    length = 3;
  }
  if (length > left) {
    return 0;
  }
  uint32_t code = bytes[0] & 0x7fU >> length;
  for (size_t i = 1; i < length; i++) {
    if ((bytes[i] & 0xc0) != 0x80) {
      return 0;
    }
    code = code << 6 | (bytes[i] & 0x3fU);
  }
  bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < least[length] || code > 0x10ffff || is_surrogate) {
    return 0;
  }
  return length;
}

void text_repair_utf8(char *text, size_t length) {
  for (size_t at = 0; at < length;) {
    size_t step = utf8_length((const unsigned char *)text + at, length - at);
    if (step == 0) {
      text[at] = '?';
    }
    at += size_max(step, 1);
  }
}

struct size_text text_size(double bytes) {
  static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  size_t unit = 0;
  while (bytes >= 1024 && unit + 1 < LENGTH(units)) {
    bytes /= 1024;
    unit++;
  }
  struct size_text size;
  text_format(size.text, sizeof size.text, "%.4g %s", bytes, units[unit]);
  return size;
}

static void *or_exit(void *memory) {
  if (!memory) {
    (void)fputs("distrun: out of memory\n", stderr);
    _exit(1);
  }
  return memory;
}

void *memory_zeroed(size_t count, size_t size) { return or_exit(calloc(count ? count : 1, size)); }

void *memory_resize(void *memory, size_t bytes) {
  return or_exit(realloc(memory, bytes ? bytes : 1));
}

char *memory_copy_text(const char *text) { return or_exit(strdup(text)); }

char *buffer_reserve(struct buffer *buffer, size_t bytes) {
  if (!buffer->data || buffer->capacity - buffer->length < bytes) {
    buffer->capacity = size_max(buffer->length + bytes, 2 * buffer->capacity);
    buffer->data = memory_resize(buffer->data, buffer->capacity);
  }
  return buffer->data + buffer->length;
}

void buffer_append(struct buffer *buffer, const void *data, size_t bytes) {
  if (bytes > 0) {
    memcpy(buffer_reserve(buffer, bytes), data, bytes);
    buffer->length += bytes;
  }
}

void buffer_drop_front(struct buffer *buffer, size_t bytes) {
  if (bytes == buffer->length) {
    buffer_free(buffer);
  } else if (bytes > 0) {
    buffer->length -= bytes;
    memmove(buffer->data, buffer->data + bytes, buffer->length);
  }
}

void buffer_free(struct buffer *buffer) {
  free(buffer->data);
  *buffer = (struct buffer){0};
}

bool descriptor_write_all(int descriptor, const void *data, size_t bytes) {
  const char *next = data;
  while (bytes > 0) {
    ssize_t written = write(descriptor, next, bytes);
    if (written >= 0) {
      next += written;
      bytes -= (size_t)written;
    } else if (errno == EAGAIN) {
      (void)poll(&(struct pollfd){.fd = descriptor, .events = POLLOUT}, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

int key_compare(const void *a, const void *b) {
  return (*(const uint64_t *)a > *(const uint64_t *)b) -
         (*(const uint64_t *)a < *(const uint64_t *)b);
}
