// The sizes in which the allocators hand out memory: 64, 128, 192 and 256 bytes, and then four
// sizes for each doubling.
#pragma once

#include "base/common.h"

struct size_class {
  size_t index;
  size_t block_bytes;
};

static inline struct size_class size_class_of(size_t bytes) {
  size_t last = size_max(bytes, 1) - 1;
  size_t shift = last < 256 ? 6 : 61 - (size_t)__builtin_clzl(last);
  size_t steps = last >> shift;
  return (struct size_class){(shift - 6) * 4 + steps, (steps + 1) << shift};
}
