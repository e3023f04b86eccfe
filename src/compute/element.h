// What each operation means for one element. The portable kernels and the local tensor operations
// are loops over these functions, and the vector kernels are tested against them.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "compute/dtype.h"

// Every NaN that a reduction produces has these bits, whichever NaNs went in.
#define ELEMENT_NAN_F32 UINT32_C(0x7fc00000)
#define ELEMENT_NAN_F64 UINT64_C(0x7ff8000000000000)

enum scalar_kind { SCALAR_REAL, SCALAR_SIGNED, SCALAR_UNSIGNED };

// Holds an element of any dtype without loss.
struct scalar {
  enum scalar_kind kind;
  double real;
  uint64_t bits; // of an integer, in two's complement
};

SPECIALISED struct scalar scalar_real(double real) {
  struct scalar scalar = {SCALAR_REAL, real, 0};
  return scalar;
}

SPECIALISED struct scalar scalar_integer(bool is_signed, uint64_t bits) {
  struct scalar scalar = {is_signed ? SCALAR_SIGNED : SCALAR_UNSIGNED, 0, bits};
  return scalar;
}

SPECIALISED double scalar_to_f64(struct scalar scalar) {
  if (scalar.kind == SCALAR_REAL) {
    return scalar.real;
  }
  return scalar.kind == SCALAR_SIGNED ? (double)(int64_t)scalar.bits : (double)scalar.bits;
}

SPECIALISED float scalar_to_f32(struct scalar scalar) {
  if (scalar.kind == SCALAR_REAL) {
    return (float)scalar.real;
  }
  return scalar.kind == SCALAR_SIGNED ? (float)(int64_t)scalar.bits : (float)scalar.bits;
}

// Drops the fraction and wraps modulo 2^64. NaN and the infinities give 0.
SPECIALISED uint64_t scalar_to_bits(struct scalar scalar) {
  if (scalar.kind != SCALAR_REAL) {
    return scalar.bits;
  }
  double size = fabs(scalar.real);
  if (size < 0x1p63) {
    return (uint64_t)(int64_t)scalar.real;
  }
  uint64_t wrapped = size < 0x1p117 ? (uint64_t)(size - trunc(size * 0x1p-64) * 0x1p64) : 0;
  return scalar.real < 0 ? 0 - wrapped : wrapped;
}

SPECIALISED bool scalar_is_nan(struct scalar scalar) {
  return scalar.kind == SCALAR_REAL && scalar.real != scalar.real;
}

// Both scalars must be of the same kind.
SPECIALISED bool scalar_less(struct scalar a, struct scalar b) {
  if (a.kind == SCALAR_REAL) {
    return a.real < b.real;
  }
  return a.kind == SCALAR_SIGNED ? (int64_t)a.bits < (int64_t)b.bits : a.bits < b.bits;
}

SPECIALISED float element_f32_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

SPECIALISED uint32_t element_bits_from_f32(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

SPECIALISED float element_widen_f16(uint16_t half) {
  uint32_t sign = (uint32_t)(half & 0x8000) << 16;
  uint32_t size = half & 0x7fffU;
  uint32_t bits;
  if (size >= 0x7c00) { // an infinity or a NaN
    bits = (size << 13) | 0x7f800000U;
  } else if (size >= 0x0400) { // a normal number
    bits = (size << 13) + ((127U - 15U) << 23);
  } else { // zero or a subnormal number
    bits = element_bits_from_f32((float)size * 0x1p-24F);
  }
  return element_f32_from_bits(sign | bits);
}

// Drops `shift` low bits, rounding to nearest and ties to even.
SPECIALISED uint32_t element_round_off(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

SPECIALISED uint16_t element_narrow_f16(float value) {
  uint32_t sign = (element_bits_from_f32(value) >> 16) & 0x8000;
  uint32_t size = element_bits_from_f32(value) & 0x7fffffffU;
  if (size > 0x7f800000U) {
    return (uint16_t)(sign | 0x7e00);
  }
  if (size >= (127U + 16U) << 23) {
    return (uint16_t)(sign | 0x7c00);
  }
  if (size >= (127U - 14U) << 23) {
    return (uint16_t)(sign | element_round_off(size - ((127U - 15U) << 23), 13));
  }
  // Floats between 0.5 and 1 are 2^-24 apart, like subnormal halves, so this sum does the rounding.
  return (uint16_t)(sign | (element_bits_from_f32(fabsf(value) + 0.5F) - 0x3f000000U));
}

SPECIALISED uint16_t element_narrow_bf16(float value) {
  return (uint16_t)(value != value ? ELEMENT_NAN_F32 >> 16
                                   : element_round_off(element_bits_from_f32(value), 16));
}

// f8_e4m3 has no infinity, and one NaN of each sign. Its exponent is 8 less than f16's would be.
SPECIALISED float element_widen_f8(enum dtype dtype, uint8_t byte) {
  if (dtype == DTYPE_F8_E5M2) {
    return element_widen_f16((uint16_t)(byte << 8));
  }
  int size = (byte & 0x7f) == 0x7f ? 0x7e00 : (byte & 0x7f) << 7;
  return element_widen_f16((uint16_t)((byte & 0x80) << 8 | size)) * 256;
}

// A value that is too large becomes the infinity of f8_e5m2, and the largest number of f8_e4m3.
SPECIALISED uint8_t element_narrow_f8(enum dtype dtype, float value) {
  bool is_e4m3 = dtype == DTYPE_F8_E4M3;
  int fraction = is_e4m3 ? 3 : 2;
  uint32_t bias = is_e4m3 ? 7 : 15;
  uint32_t largest = is_e4m3 ? 0x7e : 0x7c;
  uint32_t sign = (element_bits_from_f32(value) >> 24) & 0x80;
  uint32_t size = element_bits_from_f32(value) & 0x7fffffffU;
  if (size > 0x7f800000U) {
    return (uint8_t)(sign | 0x7f);
  }
  if (size >= (128U - bias) << 23) {
    uint32_t rounded = element_round_off(size - ((127U - bias) << 23), 23 - fraction);
    return (uint8_t)(sign | (rounded < largest ? rounded : largest));
  }
  // Floats just above this one are as far apart as the subnormal numbers, so the sum rounds.
  float base = is_e4m3 ? 0x1p14F : 0x1p7F;
  return (uint8_t)(sign |
                   (element_bits_from_f32(fabsf(value) + base) - element_bits_from_f32(base)));
}

SPECIALISED struct scalar element_load(enum dtype dtype, const void *data, size_t i) {
  switch (dtype) {
  case DTYPE_F32:
    return scalar_real(((const float *)data)[i]);
  case DTYPE_F64:
    return scalar_real(((const double *)data)[i]);
  case DTYPE_F16:
    return scalar_real(element_widen_f16(((const uint16_t *)data)[i]));
  case DTYPE_BF16:
    return scalar_real(element_f32_from_bits((uint32_t)((const uint16_t *)data)[i] << 16));
  case DTYPE_I8:
    return scalar_integer(true, (uint64_t)((const int8_t *)data)[i]);
  case DTYPE_U8:
    return scalar_integer(false, ((const uint8_t *)data)[i]);
  case DTYPE_BOOL:
    return scalar_integer(false, ((const uint8_t *)data)[i] != 0);
  case DTYPE_F8_E4M3:
  case DTYPE_F8_E5M2:
    return scalar_real(element_widen_f8(dtype, ((const uint8_t *)data)[i]));
  case DTYPE_I16:
    return scalar_integer(true, (uint64_t)((const int16_t *)data)[i]);
  case DTYPE_U16:
    return scalar_integer(false, ((const uint16_t *)data)[i]);
  case DTYPE_I32:
    return scalar_integer(true, (uint64_t)((const int32_t *)data)[i]);
  case DTYPE_U32:
    return scalar_integer(false, ((const uint32_t *)data)[i]);
  default:
    return scalar_integer(dtype == DTYPE_I64, ((const uint64_t *)data)[i]);
  }
}

SPECIALISED void element_store(enum dtype dtype, void *data, size_t i, struct scalar value) {
  switch (dtype) {
  case DTYPE_F32:
    ((float *)data)[i] = scalar_to_f32(value);
    break;
  case DTYPE_F64:
    ((double *)data)[i] = scalar_to_f64(value);
    break;
  case DTYPE_F16:
    ((uint16_t *)data)[i] = element_narrow_f16(scalar_to_f32(value));
    break;
  case DTYPE_BF16:
    ((uint16_t *)data)[i] = element_narrow_bf16(scalar_to_f32(value));
    break;
  case DTYPE_I8:
  case DTYPE_U8:
    ((uint8_t *)data)[i] = (uint8_t)scalar_to_bits(value);
    break;
  case DTYPE_BOOL:
    ((uint8_t *)data)[i] = scalar_to_f64(value) != 0;
    break;
  case DTYPE_F8_E4M3:
  case DTYPE_F8_E5M2:
    ((uint8_t *)data)[i] = element_narrow_f8(dtype, scalar_to_f32(value));
    break;
  case DTYPE_I16:
  case DTYPE_U16:
    ((uint16_t *)data)[i] = (uint16_t)scalar_to_bits(value);
    break;
  case DTYPE_I32:
  case DTYPE_U32:
    ((uint32_t *)data)[i] = (uint32_t)scalar_to_bits(value);
    break;
  default:
    ((uint64_t *)data)[i] = scalar_to_bits(value);
  }
}

// One step of a reduction. Reals other than f64 work in f32, integers wrap, and a NaN loses to a
// number in min and max.
SPECIALISED struct scalar element_combine(enum dtype dtype, enum op op, struct scalar a,
                                          struct scalar b) {
  if (op == OP_MIN || op == OP_MAX) {
    bool b_wins = op == OP_MIN ? scalar_less(b, a) : scalar_less(a, b);
    return b_wins || scalar_is_nan(a) ? b : a;
  }
  if (!dtype_is_real(dtype)) {
    return scalar_integer(dtype_is_signed(dtype),
                          op == OP_PROD ? a.bits * b.bits : a.bits + b.bits);
  }
  if (dtype == DTYPE_F64) {
    return scalar_real(op == OP_PROD ? a.real * b.real : a.real + b.real);
  }
  float x = (float)a.real;
  float y = (float)b.real;
  return scalar_real(op == OP_PROD ? x * y : x + y);
}

// The last step of a reduction over `inputs` elements.
SPECIALISED struct scalar element_finish(enum dtype dtype, enum op op, struct scalar total,
                                         int inputs) {
  if (op == OP_AVG) {
    total.real = dtype == DTYPE_F64 ? total.real / inputs : (float)total.real / (float)inputs;
  }
  return scalar_is_nan(total) ? scalar_real(element_f32_from_bits(ELEMENT_NAN_F32)) : total;
}

// One step of t:sum(), t:min() or t:max(): sums are 64 bits wide, and a NaN wins.
SPECIALISED struct scalar element_summarise(enum dtype dtype, enum op op, struct scalar a,
                                            struct scalar b) {
  if (op != OP_SUM && (scalar_is_nan(a) || scalar_is_nan(b))) {
    return scalar_is_nan(a) ? a : b;
  }
  return element_combine(dtype_is_real(dtype) ? DTYPE_F64 : dtype, op, a, b);
}

// The elementwise functions of tensors, besides the operations of a reduction.
#define ELEMENT_FUNCTIONS(X) X(ADD_SCALED) X(DIV) X(ABS) X(SQRT) X(MINIMUM) X(MAXIMUM)

#define X(NAME) FUNCTION_##NAME,
enum element_function { ELEMENT_FUNCTIONS(X) };
#undef X

// All three scalars are of the dtype's kind. ADD_SCALED gives a + scale * b. DIV and SQRT are for
// reals.
SPECIALISED struct scalar element_apply(enum dtype dtype, enum element_function function,
                                        struct scalar a, struct scalar b, struct scalar scale) {
  switch (function) {
  case FUNCTION_ADD_SCALED:
    return element_combine(dtype, OP_SUM, a, element_combine(dtype, OP_PROD, scale, b));
  case FUNCTION_DIV:
    return scalar_real(dtype == DTYPE_F64 ? a.real / b.real : (float)a.real / (float)b.real);
  case FUNCTION_ABS:
    a.real = fabs(a.real);
    a.bits = dtype_is_signed(dtype) && (int64_t)a.bits < 0 ? 0 - a.bits : a.bits;
    return a;
  case FUNCTION_SQRT:
    return scalar_real(dtype == DTYPE_F64 ? sqrt(a.real) : sqrtf((float)a.real));
  default:
    return element_summarise(dtype, function == FUNCTION_MINIMUM ? OP_MIN : OP_MAX, a, b);
  }
}

// One term of a dot product, which is 64 bits wide.
SPECIALISED struct scalar element_multiply_wide(enum dtype dtype, struct scalar a,
                                                struct scalar b) {
  return element_combine(dtype_is_real(dtype) ? DTYPE_F64 : dtype, OP_PROD, a, b);
}

// The sum of no elements.
SPECIALISED struct scalar element_zero(enum dtype dtype) {
  return dtype_is_real(dtype) ? scalar_real(-0.0) : scalar_integer(dtype_is_signed(dtype), 0);
}

// Unlike in arithmetic, a NaN is the same as a NaN.
SPECIALISED bool element_same(struct scalar a, struct scalar b) {
  return (a.real == b.real && a.bits == b.bits) || (scalar_is_nan(a) && scalar_is_nan(b));
}

// Returns whether |a - b| <= atol + rtol * |b|. A NaN is close to nothing, and an infinity is close
// only to itself.
SPECIALISED bool element_close(struct scalar a, struct scalar b, double rtol, double atol) {
  if (a.kind != SCALAR_REAL) {
    uint64_t gap = scalar_less(a, b) ? b.bits - a.bits : a.bits - b.bits;
    return (double)gap <= atol + rtol * fabs(scalar_to_f64(b));
  }
  double gap = fabs(a.real - b.real);
  return a.real == b.real || (gap < INFINITY && gap <= atol + rtol * fabs(b.real));
}

// Returns the precision of a real dtype in bits.
SPECIALISED int element_significand_bits(enum dtype dtype) {
  switch (dtype) {
  case DTYPE_F64:
    return 53;
  case DTYPE_F32:
    return 24;
  case DTYPE_F16:
    return 11;
  case DTYPE_F8_E4M3:
    return 4;
  case DTYPE_F8_E5M2:
    return 3;
  default:
    return 8;
  }
}

// Returns the random number at position `index` of the stream `seed`. It is uniform in [0, 1), and
// exact in `dtype`. The generator is SplitMix64, which needs no state, so every device gives the
// same numbers in whatever order it computes them.
SPECIALISED struct scalar element_random(enum dtype dtype, uint64_t seed, uint64_t index) {
  uint64_t mixed = seed + (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
  mixed = (mixed ^ (mixed >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
  mixed = (mixed ^ (mixed >> 27)) * UINT64_C(0x94d049bb133111eb);
  mixed ^= mixed >> 31;
  int digits = element_significand_bits(dtype);
  return scalar_real((double)(int64_t)(mixed >> (64 - digits)) / (double)(INT64_C(1) << digits));
}
