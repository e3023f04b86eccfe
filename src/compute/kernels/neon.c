// The vector kernels for 64-bit Arm.
#include <arm_neon.h>

#define VECTOR_BYTES ((size_t)16)
#include "compute/kernels/vector.h"

SPECIALISED vector_f32 vector_widen_f16(const char *data) {
  return (vector_f32)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)data)));
}

SPECIALISED vector vector_narrow_f16(vector_f32 low, vector_f32 high) {
  return (vector)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)low), (float32x4_t)high);
}

// This is a plain store, because Arm cores notice a long run of stores and bypass the cache by
// themselves.
SPECIALISED void vector_store_past_cache(char *data, vector value) {
  memcpy(data, &value, sizeof value);
}

SPECIALISED vector vector_merge_halves(vector low, vector high) {
  return (vector)vbslq_u32(vdupq_n_u32(0xffff), (uint32x4_t)low, (uint32x4_t)high);
}

// These maximums are NaN if any of their operands is.
SPECIALISED bool vector_has_nan(vector_f32 a, vector_f32 b) {
  return isnan(vmaxvq_f32(vmaxq_f32((float32x4_t)a, (float32x4_t)b)));
}

SPECIALISED void vector_drain_stores(void) {}

const struct kernels kernels_neon = {"neon", VECTOR_BYTES, reduce, copy_past_cache};
