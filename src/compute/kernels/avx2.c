// The vector kernels for AVX2 with F16C.
#include <immintrin.h>

#define VECTOR_BYTES ((size_t)32)
#include "compute/kernels/vector.h"

SPECIALISED vector_f32 vector_widen_f16(const char *data) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const void *)data));
}

SPECIALISED vector vector_narrow_f16(vector_f32 low, vector_f32 high) {
  return (vector)_mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
}

SPECIALISED void vector_store_past_cache(char *data, vector value) {
  _mm256_stream_si256((void *)data, (__m256i)value);
}

SPECIALISED vector vector_merge_halves(vector low, vector high) {
  return (vector)_mm256_blend_epi16((__m256i)low, (__m256i)high, 0xaa);
}

SPECIALISED bool vector_has_nan(vector_f32 a, vector_f32 b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)) != 0;
}

SPECIALISED void vector_drain_stores(void) { _mm_sfence(); }

const struct kernels kernels_avx2 = {"avx2", VECTOR_BYTES, reduce, copy_past_cache};
