// Reductions over several inputs in one pass, with the best vector instructions of this CPU.
#pragma once

#include "base/common.h"
#include "compute/dtype.h"

struct reduction {
  enum dtype dtype;
  enum op op;
  void *output; // may be one of the inputs, but may not overlap one otherwise
  const void *const *inputs;
  int input_count;
  size_t bytes;
  bool bypass_cache; // for an output too large to be read from the cache later
};

// A kernel set: the kernels for one instruction set.
struct kernels {
  const char *name;
  size_t vector_bytes;
  // Reduces the bytes from `begin` to `end`, which must be a whole number of vectors. With
  // `bypass_cache`, the output must be aligned to a vector at `begin`.
  void (*reduce)(const struct reduction *reduction, size_t begin, size_t end);
  // May be NULL. `target` must be aligned to a vector, and `bytes` must be a whole number of
  // vectors.
  void (*copy_past_cache)(char *target, const char *source, size_t bytes);
};

extern const struct kernels kernels_portable, kernels_avx2, kernels_avx512, kernels_neon;

// Returns the kernel sets that this CPU can run, best first. The list ends with the portable set
// and then NULL.
const struct kernels *const *kernels_supported(void);

const struct kernels *kernels_current(void);
// Uses the named set in place of the best one. Fails if this CPU cannot run it.
bool kernels_choose(const char *name);

// Combines the inputs in order. The bits of the result do not depend on the kernel set, the length
// or the alignment.
void kernels_reduce(const struct reduction *reduction);
// Like memcpy, for a target that would not stay in the cache anyway.
void kernels_copy_past_cache(char *target, const char *source, size_t bytes);
