// Element types and reduction operations.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Marks a function that is always inlined, so that a constant dtype or op specialises its code.
#ifndef SPECIALISED
#define SPECIALISED static inline __attribute__((always_inline))
#endif

#define DTYPES(X) X(F32) X(F64) X(F16) X(BF16) X(I8) X(U8) X(I32) X(U32) X(I64) X(U64)

enum dtype {
  DTYPE_F32,
  DTYPE_F64,
  DTYPE_F16,
  DTYPE_BF16,
  DTYPE_I8,
  DTYPE_U8,
  DTYPE_I32,
  DTYPE_U32,
  DTYPE_I64,
  DTYPE_U64,
  DTYPE_COUNT
};

#define OPS(X) X(SUM) X(PROD) X(MIN) X(MAX) X(AVG)

#define X(NAME) OP_##NAME,
enum op { OPS(X) OP_COUNT };
#undef X

// Both lists end with NULL.
extern const char *const dtype_names[DTYPE_COUNT + 1];
extern const char *const op_names[OP_COUNT + 1];

// Accepts distrun's names and torch's names. Returns DTYPE_COUNT for any other name.
enum dtype dtype_from_name(const char *name);

SPECIALISED bool dtype_is_real(enum dtype dtype) { return dtype <= DTYPE_BF16; }

SPECIALISED bool dtype_is_signed(enum dtype dtype) {
  return dtype == DTYPE_I8 || dtype == DTYPE_I32 || dtype == DTYPE_I64;
}

SPECIALISED size_t dtype_size(enum dtype dtype) {
  switch (dtype) {
  case DTYPE_I8:
  case DTYPE_U8:
    return 1;
  case DTYPE_F16:
  case DTYPE_BF16:
    return 2;
  case DTYPE_F32:
  case DTYPE_I32:
  case DTYPE_U32:
    return 4;
  default:
    return 8;
  }
}
