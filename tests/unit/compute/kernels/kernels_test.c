// Checks that every vector kernel set of this CPU gives the same bits as the portable set. The
// inputs are random bits, with NaNs, infinities, zeros and subnormals among them. This test needs
// only libc, so that it can also be built for another CPU and run in an emulator.
#include <stdalign.h>
#include <stdio.h>
#include <string.h>

#include "compute/kernels/kernels.h"

#define MOST_INPUTS 5
#define MOST_BYTES 2048

static alignas(64) unsigned char inputs[MOST_INPUTS][MOST_BYTES + 64];

static uint64_t next_random(void) {
  static uint64_t state;
  return state = digest_add(state, 1);
}

static void fill(unsigned char *data, enum dtype dtype) {
  // The top 16 bits of zeros, infinities and NaNs in each real type.
  static const uint16_t tops[] = {0,      0x8000, 0x7c00, 0x7e01, 0x7f80,
                                  0xff80, 0xffc1, 0x7ff0, 0xfff8};
  size_t size = dtype_size(dtype);
  for (size_t at = 0; at + size <= sizeof inputs[0]; at += size) {
    uint64_t bits = next_random();
    if (next_random() % 4 == 0) {
      bits = (uint64_t)tops[next_random() % LENGTH(tops)] << 48 >> (64 - 8 * size);
    }
    memcpy(data + at, &bits, size);
  }
}

static bool agrees(const struct kernels *set, enum dtype dtype, enum op op) {
  static alignas(64) unsigned char outputs[2][MOST_BYTES + 64];
  size_t size = dtype_size(dtype);
  const void *sources[MOST_INPUTS];
  struct reduction reduction = {.dtype = dtype,
                                .op = op,
                                .inputs = sources,
                                .input_count = 2 + (int)(next_random() % (MOST_INPUTS - 1)),
                                .bytes = next_random() % MOST_BYTES / size * size,
                                .bypass_cache = next_random() % 2};
  for (int i = 0; i < reduction.input_count; i++) {
    fill(inputs[i], dtype);
    sources[i] = inputs[i] + next_random() % 64 / size * size;
  }
  size_t offset = next_random() % 64 / size * size;
  memset(outputs, 0xa5, sizeof outputs); // a store past the end shows as a difference too
  for (int i = 0; i < 2; i++) {
    kernels_choose(i == 0 ? "portable" : set->name);
    reduction.output = outputs[i] + offset;
    kernels_reduce(&reduction);
  }
  return memcmp(outputs[0], outputs[1], sizeof outputs[0]) == 0;
}

static bool copies(void) {
  static alignas(64) char outputs[2][MOST_BYTES + 64];
  size_t bytes = next_random() % MOST_BYTES;
  size_t offset = next_random() % 64;
  const char *source = (char *)inputs[0] + next_random() % 64;
  memset(outputs, 0xa5, sizeof outputs);
  memcpy(outputs[0] + offset, source, bytes);
  kernels_copy_past_cache(outputs[1] + offset, source, bytes);
  return memcmp(outputs[0], outputs[1], sizeof outputs[0]) == 0;
}

int main(void) {
  for (const struct kernels *const *set = kernels_supported(); *set != &kernels_portable; set++) {
    for (int trial = 0; trial < 100 * DTYPE_COUNT * OP_COUNT; trial++) {
      enum dtype dtype = trial % DTYPE_COUNT;
      enum op op = trial / DTYPE_COUNT % OP_COUNT;
      if ((op != OP_AVG || dtype_is_real(dtype)) && !(agrees(*set, dtype, op) && copies())) {
        printf("%s differs for dtype %d and op %d\n", (*set)->name, dtype, op);
        return 1;
      }
    }
    printf("%s agrees\n", (*set)->name);
  }
  return 0;
}
