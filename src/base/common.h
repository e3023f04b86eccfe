// Small helpers that every layer uses.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LENGTH(array) (sizeof(array) / sizeof((array)[0]))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define CACHE_LINE ((size_t)64)
// A small collective is a long chain of short functions. So the functions at the top of that chain
// are marked HOT, which inlines everything that they call, except the functions marked RARE.
#define HOT __attribute__((flatten))
#define RARE __attribute__((noinline, cold))
#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

static inline size_t size_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t size_max(size_t a, size_t b) { return a > b ? a : b; }
static inline size_t size_round_up(size_t size, size_t unit) {
  return (size + unit - 1) / unit * unit;
}

// Folds a value into a running 64-bit digest. The digest is not cryptographic.
static inline uint64_t digest_add(uint64_t digest, uint64_t value) {
  uint64_t mixed = (digest ^ value) * UINT64_C(0x9fb21c651e98df25) + UINT64_C(0x9e3779b97f4a7c15);
  mixed = (mixed ^ (mixed >> 32)) * UINT64_C(0xd6e8feb86659fd93);
  return mixed ^ (mixed >> 29);
}

// Why an operation failed, in words for the user.
struct error {
  char text[320];
};

// Formats the text of `error`. Always returns false, so that a failing function can return the
// result.
bool error_set(struct error *error, const char *format, ...) PRINTF_LIKE(2);

// Formats into a fixed buffer, cutting what does not fit. Returns the length written.
size_t text_format(char *text, size_t capacity, const char *format, ...) PRINTF_LIKE(3);

// Turns each byte that is not part of valid UTF-8 into a question mark.
void text_repair_utf8(char *text, size_t length);

struct size_text {
  char text[24];
};
// Returns a text like "1.5 MiB".
struct size_text text_size(double bytes);

// These allocate memory for bookkeeping. If none is left, they end the process with a message.
void *memory_zeroed(size_t count, size_t size) __attribute__((returns_nonnull));
void *memory_resize(void *memory, size_t bytes) __attribute__((returns_nonnull));
char *memory_copy_text(const char *text) __attribute__((returns_nonnull));

// A growing array of bytes. A buffer that is all zeros is empty.
struct buffer {
  char *data;
  size_t length;
  size_t capacity;
};

// Makes room for `bytes` more bytes, and returns where to write them. Does not change the length.
char *buffer_reserve(struct buffer *buffer, size_t bytes);
void buffer_append(struct buffer *buffer, const void *data, size_t bytes);
void buffer_drop_front(struct buffer *buffer, size_t bytes);
void buffer_free(struct buffer *buffer);

// Writes all the bytes, even if somebody has made the descriptor non-blocking. On failure, sets
// errno and returns false.
bool descriptor_write_all(int descriptor, const void *data, size_t bytes);

// For tsearch, on structs that start with a key of 64 bits.
int key_compare(const void *a, const void *b);
