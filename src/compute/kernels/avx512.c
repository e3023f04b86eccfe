// The vector kernels for AVX-512 (F, BW, DQ and VL).
#include <immintrin.h>

#define VECTOR_BYTES ((size_t)64)
#include "compute/kernels/vector.h"

SPECIALISED vector_f32 vector_widen_f16(const char *data) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)data));
}

SPECIALISED vector vector_narrow_f16(vector_f32 low, vector_f32 high) {
  __m512i lanes = _mm512_castsi256_si512(_mm512_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
  return (vector)_mm512_inserti64x4(lanes, _mm512_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT), 1);
}

SPECIALISED void vector_store_past_cache(char *data, vector value) {
  _mm512_stream_si512((void *)data, (__m512i)value);
}

SPECIALISED vector vector_merge_halves(vector low, vector high) {
  return (vector)_mm512_mask_blend_epi16(0xaaaaaaaa, (__m512i)low, (__m512i)high);
}

SPECIALISED bool vector_has_nan(vector_f32 a, vector_f32 b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q) != 0;
}

SPECIALISED void vector_drain_stores(void) { _mm_sfence(); }

const struct kernels kernels_avx512 = {"avx512", VECTOR_BYTES, reduce, copy_past_cache};
