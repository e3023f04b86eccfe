// Chooses a kernel set, and splits a reduction into a body of whole vectors and the elements before
// and after that body.
#include "compute/kernels/kernels.h"

#include <string.h>

static const struct kernels *supported[4];
static const struct kernels *current;

__attribute__((constructor)) static void detect(void) {
  size_t count = 0;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported[count++] = &kernels_avx512;
  }
  // F16C is older than AVX2 on both vendors' CPUs, and part of the same x86-64-v3 level.
  if (__builtin_cpu_supports("avx2")) {
    supported[count++] = &kernels_avx2;
  }
#elif defined(__aarch64__)
  supported[count++] = &kernels_neon;
#endif
  supported[count] = &kernels_portable;
  current = supported[0];
}

const struct kernels *const *kernels_supported(void) { return supported; }

const struct kernels *kernels_current(void) { return current; }

bool kernels_choose(const char *name) {
  for (const struct kernels *const *set = supported; *set; set++) {
    if (strcmp((*set)->name, name) == 0) {
      current = *set;
      return true;
    }
  }
  return false;
}

void kernels_reduce(const struct reduction *reduction) {
  size_t bytes = reduction->bytes;
  if (reduction->input_count == 1) {
    if (bytes > 0 && reduction->output != reduction->inputs[0]) {
      memcpy(reduction->output, reduction->inputs[0], bytes);
    }
    return;
  }
  size_t mask = current->vector_bytes - 1;
  size_t begin = 0;
  if (reduction->bypass_cache) {
    begin = size_min(bytes, (0 - (uintptr_t)reduction->output) & mask);
    kernels_portable.reduce(reduction, 0, begin);
  }
  size_t end = begin + ((bytes - begin) & ~mask);
  if (begin < end) {
    current->reduce(reduction, begin, end);
  }
  if (end < bytes) {
    kernels_portable.reduce(reduction, end, bytes);
  }
}

void kernels_copy_past_cache(char *target, const char *source, size_t bytes) {
  size_t begin = size_min(bytes, (0 - (uintptr_t)target) % CACHE_LINE);
  size_t end = current->copy_past_cache ? bytes - (bytes - begin) % CACHE_LINE : begin;
  memcpy(target, source, begin);
  if (begin < end) {
    current->copy_past_cache(target + begin, source + begin, end - begin);
  }
  memcpy(target + end, source + end, bytes - end);
}
