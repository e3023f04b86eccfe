// Small helpers that every layer uses.
#include "base/common.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool problem_set(struct problem *problem, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(problem->text, sizeof problem->text, format, arguments);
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
