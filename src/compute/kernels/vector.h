// Reductions in the compiler's generic vectors, compiled once for each instruction set. The file
// that includes this one sets VECTOR_BYTES, and defines the vector_* functions that are declared
// below.
#pragma once

#include "compute/element.h"
#include "compute/kernels/kernels.h"

// How far ahead the inputs are prefetched. A line in another core's cache is slow to arrive, and
// the CPU's own prefetcher stops at the end of a page.
#define PREFETCH_BYTES KIB

#define VECTOR_OF(type) type __attribute__((vector_size(VECTOR_BYTES)))
typedef VECTOR_OF(float) vector_f32;
typedef VECTOR_OF(double) vector_f64;
typedef VECTOR_OF(int8_t) vector_i8;
typedef VECTOR_OF(uint8_t) vector_u8;
typedef VECTOR_OF(int16_t) vector_i16;
typedef VECTOR_OF(uint16_t) vector_u16;
typedef VECTOR_OF(int32_t) vector_i32;
typedef VECTOR_OF(uint32_t) vector_u32;
typedef VECTOR_OF(int64_t) vector_i64;
typedef VECTOR_OF(uint64_t) vector_u64;
// A vector whose lanes may hold any type.
typedef vector_u32 vector;

// Reads half a vector of f16.
SPECIALISED vector_f32 vector_widen_f16(const char *data);
SPECIALISED vector vector_narrow_f16(vector_f32 low, vector_f32 high);
// Takes the low 16 bits of each 32-bit lane from `low`, and the high 16 bits from `high`.
SPECIALISED vector vector_merge_halves(vector low, vector high);
SPECIALISED bool vector_has_nan(vector_f32 a, vector_f32 b);
SPECIALISED void vector_store_past_cache(char *data, vector value);
// Orders the stores that bypassed the cache before all later stores.
SPECIALISED void vector_drain_stores(void);

// One vector of elements while it is being reduced. 16-bit reals are widened to f32, and so fill
// both fields. Other dtypes use only `first`.
struct total {
  vector first, second;
};

SPECIALISED bool is_half(enum dtype dtype) { return dtype == DTYPE_F16 || dtype == DTYPE_BF16; }

SPECIALISED struct total load(enum dtype dtype, const void *input, size_t at) {
  const char *data = (const char *)input + at;
  if (dtype == DTYPE_F16) {
    return (struct total){(vector)vector_widen_f16(data),
                          (vector)vector_widen_f16(data + VECTOR_BYTES / 2)};
  }
  vector lanes;
  memcpy(&lanes, data, sizeof lanes);
  if (dtype == DTYPE_BF16) { // splitting into even and odd elements needs no shuffle
    return (struct total){lanes << 16, lanes & 0xffff0000U};
  }
  if (dtype == DTYPE_BOOL) {
    lanes = (vector)((vector_u8)lanes != 0) & 0x01010101U;
  }
  return (struct total){lanes, lanes};
}

SPECIALISED vector choose(vector mask, vector yes, vector no) {
  return (mask & yes) | (~mask & no);
}

SPECIALISED vector less(enum dtype dtype, vector a, vector b) {
  switch (dtype) {
  case DTYPE_F64:
    return (vector)((vector_f64)a < (vector_f64)b);
  case DTYPE_I8:
    return (vector)((vector_i8)a < (vector_i8)b);
  case DTYPE_U8:
    return (vector)((vector_u8)a < (vector_u8)b);
  case DTYPE_I16:
    return (vector)((vector_i16)a < (vector_i16)b);
  case DTYPE_U16:
    return (vector)((vector_u16)a < (vector_u16)b);
  case DTYPE_I32:
    return (vector)((vector_i32)a < (vector_i32)b);
  case DTYPE_U32:
    return (vector)(a < b);
  case DTYPE_I64:
    return (vector)((vector_i64)a < (vector_i64)b);
  case DTYPE_U64:
    return (vector)((vector_u64)a < (vector_u64)b);
  default:
    return (vector)((vector_f32)a < (vector_f32)b);
  }
}

SPECIALISED vector is_nan(enum dtype dtype, vector a) {
  // NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself
  return dtype == DTYPE_F64 ? (vector)((vector_f64)a != (vector_f64)a)
                            : (vector)((vector_f32)a != (vector_f32)a);
  // NOLINTEND(misc-redundant-expression)
}

#define ADD_OR_MULTIPLY(type) (vector)(op == OP_PROD ? (type)a * (type)b : (type)a + (type)b)

SPECIALISED vector combine_lanes(enum dtype dtype, enum op op, vector a, vector b) {
  if (dtype == DTYPE_BOOL) {
    return op == OP_SUM || op == OP_MAX ? a | b : a & b;
  }
  if (op == OP_MIN || op == OP_MAX) {
    vector wins = op == OP_MIN ? less(dtype, b, a) : less(dtype, a, b);
    return choose(dtype_is_real(dtype) ? wins | is_nan(dtype, a) : wins, b, a);
  }
  if (dtype_is_real(dtype)) {
    return dtype == DTYPE_F64 ? ADD_OR_MULTIPLY(vector_f64) : ADD_OR_MULTIPLY(vector_f32);
  }
  if (dtype_size(dtype) <= 2) {
    return dtype_size(dtype) == 1 ? ADD_OR_MULTIPLY(vector_u8) : ADD_OR_MULTIPLY(vector_u16);
  }
  return dtype_size(dtype) == 4 ? ADD_OR_MULTIPLY(vector_u32) : ADD_OR_MULTIPLY(vector_u64);
}

SPECIALISED struct total combine(enum dtype dtype, enum op op, struct total a, struct total b) {
  a.first = combine_lanes(dtype, op, a.first, b.first);
  if (is_half(dtype)) {
    a.second = combine_lanes(dtype, op, a.second, b.second);
  }
  return a;
}

SPECIALISED vector finish_lanes(enum dtype dtype, enum op op, vector total, int inputs) {
  if (op != OP_AVG) {
    return total;
  }
  return dtype == DTYPE_F64 ? (vector)((vector_f64)total / (double)inputs)
                            : (vector)((vector_f32)total / (float)inputs);
}

// Rounds to nearest, with ties to even. It works in 16-bit lanes, so that each instruction serves
// both `even` and `odd`. A NaN that comes from bf16 has no low bits set, so it stays a NaN.
SPECIALISED vector narrow_bf16(vector even, vector odd) {
  vector_u16 kept = (vector_u16)vector_merge_halves(even >> 16, odd);
  vector_u16 dropped = (vector_u16)vector_merge_halves(even, odd << 16);
  vector_i16 rounds_up = (vector_i16)((dropped ^ 0x8000) | (kept & 1)) > 0;
  return (vector)(kept - (vector_u16)rounds_up);
}

// Gives every NaN the same bits, because CPUs differ in which NaN an operation produces.
SPECIALISED vector unify_nans(enum dtype dtype, vector lanes) {
  if (is_half(dtype)) {
    int16_t infinity = dtype == DTYPE_F16 ? 0x7c00 : 0x7f80;
    int16_t nan = dtype == DTYPE_F16 ? 0x7e00 : ELEMENT_NAN_F32 >> 16;
    vector_i16 mask = ((vector_i16)lanes & 0x7fff) > infinity;
    return (vector)((mask & nan) | (~mask & (vector_i16)lanes));
  }
  vector nan = dtype == DTYPE_F64 ? (vector)((vector_u64){0} + ELEMENT_NAN_F64)
                                  : (vector){0} + ELEMENT_NAN_F32;
  return dtype_is_real(dtype) ? choose(is_nan(dtype, lanes), nan, lanes) : lanes;
}

SPECIALISED void store(enum dtype dtype, enum op op, char *output, struct total total, int inputs,
                       bool bypass_cache) {
  vector lanes = finish_lanes(dtype, op, total.first, inputs);
  bool may_have_nan = true;
  if (is_half(dtype)) {
    vector second = finish_lanes(dtype, op, total.second, inputs);
    // Arithmetic limits the speed of 16-bit reals, so they skip a step that is seldom needed.
    may_have_nan = __builtin_expect(vector_has_nan((vector_f32)lanes, (vector_f32)second), false);
    lanes = dtype == DTYPE_F16 ? vector_narrow_f16((vector_f32)lanes, (vector_f32)second)
                               : narrow_bf16(lanes, second);
  }
  if (may_have_nan) {
    lanes = unify_nans(dtype, lanes);
  }
  if (bypass_cache) {
    vector_store_past_cache(output, lanes);
  } else {
    memcpy(output, &lanes, sizeof lanes);
  }
}

// Reduces blocks of `width` vectors while they fit, and returns where it stopped.
SPECIALISED size_t reduce_blocks(enum dtype dtype, enum op op, const struct reduction *reduction,
                                 size_t at, size_t end, size_t width, int count) {
  const void *const *inputs = reduction->inputs;
  const void *first = inputs[0];
  const void *second = inputs[1];
  char *output = reduction->output;
  bool bypass_cache = reduction->bypass_cache;
  for (; end - at >= width * VECTOR_BYTES; at += width * VECTOR_BYTES) {
    struct total totals[4];
#pragma GCC unroll 4
    for (size_t line = 0; line < width * VECTOR_BYTES; line += CACHE_LINE) {
      __builtin_prefetch((const char *)first + at + line + PREFETCH_BYTES);
      __builtin_prefetch((const char *)second + at + line + PREFETCH_BYTES);
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < width; i++) {
      size_t from = at + i * VECTOR_BYTES;
      totals[i] = combine(dtype, op, load(dtype, first, from), load(dtype, second, from));
    }
    for (int input = 2; input < count; input++) {
#pragma GCC unroll 4
      for (size_t i = 0; i < width; i++) {
        totals[i] =
            combine(dtype, op, totals[i], load(dtype, inputs[input], at + i * VECTOR_BYTES));
      }
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < width; i++) {
      store(dtype, op, output + at + i * VECTOR_BYTES, totals[i], count, bypass_cache);
    }
  }
  return at;
}

SPECIALISED void reduce_as(enum dtype dtype, enum op op, const struct reduction *reduction,
                           size_t begin, size_t end) {
  if (dtype_is_f8(dtype)) {
    kernels_portable.reduce(reduction, begin, end);
    return;
  }
  int count = reduction->input_count;
  size_t width = is_half(dtype) ? 2 : 4; // as many vectors as the registers hold
  size_t at;
  if (count == 2 && op == OP_SUM) { // the commonest case gets a loop with a constant count
    at = reduce_blocks(dtype, op, reduction, begin, end, 4, 2);
  } else {
    at = reduce_blocks(dtype, op, reduction, begin, end, width, count);
  }
  reduce_blocks(dtype, op, reduction, at, end, 1, count);
  if (reduction->bypass_cache) {
    vector_drain_stores();
  }
}

static void copy_past_cache(char *target, const char *source, size_t bytes) {
#pragma GCC unroll 4
  for (size_t at = 0; at < bytes; at += VECTOR_BYTES) {
    __builtin_prefetch(source + at + PREFETCH_BYTES);
    vector_store_past_cache(target + at, load(DTYPE_U8, source, at).first);
  }
  vector_drain_stores();
}

#include "compute/kernels/dispatch.h"
