// Reductions in the compiler's generic vectors, compiled once for each instruction set.
// The including file sets VECTOR_BYTES, and defines the four functions declared first.
#pragma once

#include "core/element.h"
#include "core/kernels/kernels.h"

#define VECTOR_OF(type) type __attribute__((vector_size(VECTOR_BYTES)))
typedef VECTOR_OF(float) vector_f32;
typedef VECTOR_OF(double) vector_f64;
typedef VECTOR_OF(int8_t) vector_i8;
typedef VECTOR_OF(uint8_t) vector_u8;
typedef VECTOR_OF(int32_t) vector_i32;
typedef VECTOR_OF(uint32_t) vector_u32;
typedef VECTOR_OF(int64_t) vector_i64;
typedef VECTOR_OF(uint64_t) vector_u64;
// Lanes of any type.
typedef vector_u32 vector;

// Reads half a vector of f16.
SPECIALISED vector_f32 vector_widen_f16(const char *data);
SPECIALISED vector vector_narrow_f16(vector_f32 low, vector_f32 high);
SPECIALISED void vector_store_past_cache(char *data, vector value);
// Orders such stores before later ones.
SPECIALISED void vector_drain_stores(void);

// One vector of elements while it is being reduced. 16-bit reals fill both halves, as f32.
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
  if (dtype == DTYPE_BF16) { // even and odd elements, which needs no shuffle
    return (struct total){lanes << 16, lanes & 0xffff0000U};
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
  if (op == OP_MIN || op == OP_MAX) {
    vector wins = op == OP_MIN ? less(dtype, b, a) : less(dtype, a, b);
    return choose(dtype_is_real(dtype) ? wins | is_nan(dtype, a) : wins, b, a);
  }
  if (dtype_is_real(dtype)) {
    return dtype == DTYPE_F64 ? ADD_OR_MULTIPLY(vector_f64) : ADD_OR_MULTIPLY(vector_f32);
  }
  return dtype_size(dtype) == 1   ? ADD_OR_MULTIPLY(vector_u8)
         : dtype_size(dtype) == 4 ? ADD_OR_MULTIPLY(vector_u32)
                                  : ADD_OR_MULTIPLY(vector_u64);
}

SPECIALISED struct total combine(enum dtype dtype, enum op op, struct total a, struct total b) {
  a.first = combine_lanes(dtype, op, a.first, b.first);
  if (is_half(dtype)) {
    a.second = combine_lanes(dtype, op, a.second, b.second);
  }
  return a;
}

SPECIALISED vector finish_lanes(enum dtype dtype, enum op op, vector total, int inputs) {
  if (op == OP_AVG) {
    total = dtype == DTYPE_F64 ? (vector)((vector_f64)total / (double)inputs)
                               : (vector)((vector_f32)total / (float)inputs);
  }
  vector nan = dtype == DTYPE_F64 ? (vector)((vector_u64){0} + ELEMENT_NAN_F64)
                                  : (vector){0} + ELEMENT_NAN_F32;
  return dtype_is_real(dtype) ? choose(is_nan(dtype, total), nan, total) : total;
}

SPECIALISED vector round_to_bf16(vector lanes) { return lanes + 0x7fff + ((lanes >> 16) & 1); }

SPECIALISED void store(enum dtype dtype, enum op op, char *output, struct total total, int inputs,
                       bool bypass_cache) {
  vector lanes = finish_lanes(dtype, op, total.first, inputs);
  if (is_half(dtype)) {
    vector second = finish_lanes(dtype, op, total.second, inputs);
    lanes = dtype == DTYPE_F16 ? vector_narrow_f16((vector_f32)lanes, (vector_f32)second)
                               : round_to_bf16(lanes) >> 16 | (round_to_bf16(second) & 0xffff0000U);
  }
  if (bypass_cache) {
    vector_store_past_cache(output, lanes);
  } else {
    memcpy(output, &lanes, sizeof lanes);
  }
}

// Reduces blocks of `width` vectors while they fit, and returns where it stopped.
SPECIALISED size_t reduce_blocks(enum dtype dtype, enum op op, const struct reduction *reduction,
                                 size_t at, size_t end, size_t width) {
  const void *const *inputs = reduction->inputs;
  const void *first = inputs[0];
  const void *second = inputs[1];
  int count = reduction->input_count;
  char *output = reduction->output;
  bool bypass_cache = reduction->bypass_cache;
  for (; end - at >= width * VECTOR_BYTES; at += width * VECTOR_BYTES) {
    struct total totals[4];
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
  size_t at = reduce_blocks(dtype, op, reduction, begin, end, 4);
  reduce_blocks(dtype, op, reduction, at, end, 1);
  if (reduction->bypass_cache) {
    vector_drain_stores();
  }
}

#include "core/kernels/dispatch.h"
