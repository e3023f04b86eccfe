// Element types and reduction operations.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Marks a function that is always inlined, so that a constant dtype or op specialises its code.
#ifndef SPECIALISED
#define SPECIALISED static inline __attribute__((always_inline))
#endif

// clang-format off
#define DTYPES(X) X(F32) X(F64) X(F16) X(BF16) X(I8) X(U8) X(I32) X(U32) X(I64) X(U64) \
                  X(I16) X(U16) X(BOOL) X(F8_E4M3) X(F8_E5M2)
// clang-format on

#define X(NAME) DTYPE_##NAME,
enum dtype { DTYPES(X) DTYPE_COUNT };
#undef X

#define OPS(X) X(SUM) X(PROD) X(MIN) X(MAX) X(AVG)

#define X(NAME) OP_##NAME,
enum op { OPS(X) OP_COUNT };
#undef X

// Both lists end with NULL.
extern const char *const dtype_names[DTYPE_COUNT + 1];
extern const char *const op_names[OP_COUNT + 1];

// Accepts distrun's names and torch's names. Returns DTYPE_COUNT for any other name.
enum dtype dtype_from_name(const char *name);

SPECIALISED bool dtype_is_f8(enum dtype dtype) {
  return dtype == DTYPE_F8_E4M3 || dtype == DTYPE_F8_E5M2;
}

SPECIALISED bool dtype_is_real(enum dtype dtype) {
  return dtype <= DTYPE_BF16 || dtype_is_f8(dtype);
}

// Whether it is one of those that NCCL and oneCCL have on every device.
SPECIALISED bool dtype_is_common(enum dtype dtype) { return dtype <= DTYPE_U64; }

SPECIALISED bool dtype_is_signed(enum dtype dtype) {
  return dtype == DTYPE_I8 || dtype == DTYPE_I16 || dtype == DTYPE_I32 || dtype == DTYPE_I64;
}

SPECIALISED size_t dtype_size(enum dtype dtype) {
  switch (dtype) {
  case DTYPE_I8:
  case DTYPE_U8:
  case DTYPE_BOOL:
  case DTYPE_F8_E4M3:
  case DTYPE_F8_E5M2:
    return 1;
  case DTYPE_F16:
  case DTYPE_BF16:
  case DTYPE_I16:
  case DTYPE_U16:
    return 2;
  case DTYPE_F32:
  case DTYPE_I32:
  case DTYPE_U32:
    return 4;
  default:
    return 8;
  }
}
