// A local operation on tensors, as every device and its kernels are given it.
#pragma once

#include "compute/element.h"

enum computation_kind {
  COMPUTE_FILL,      // target = value
  COMPUTE_ARANGE,    // target = `first`, `first` + 1...
  COMPUTE_RANDOM,    // target = numbers `first`... of the stream `seed`
  COMPUTE_CONVERT,   // target = source, which has `source_dtype`
  COMPUTE_COMBINE,   // target = target `op` source, or `op` value where there is no source
  COMPUTE_APPLY,     // target = `function` of target and source, or value where there is no source
  COMPUTE_SUMMARISE, // result = `op` over target, which is not empty
  COMPUTE_COMPARE,   // result = how many elements of target are not close to source's
  COMPUTE_DOT,       // result = the sum of target times source
  COMPUTE_FIND,      // result = `first` + the index of the first element that is the same as value
};

// An operation on `count` elements of one device. Source and target are equal or do not overlap.
struct computation {
  enum computation_kind kind;
  enum dtype dtype, source_dtype;
  enum op op;
  enum element_function function;
  void *target;
  const void *source;
  size_t count;
  struct scalar value, scale;
  uint64_t seed, first;
  double rtol, atol;
};

// A copy of `count` rows of `width` bytes, which start a pitch apart. The two sides do not overlap.
struct rows {
  char *target;
  const char *source;
  size_t count, width;
  size_t target_pitch, source_pitch;
};

// target = left x right, in row-major order. `left` has `rows` x `inner` elements, and `right` has
// `inner` x `columns`. No length is 0, and the target overlaps neither.
struct product {
  enum dtype dtype;
  void *target;
  const void *left, *right;
  int rows, inner, columns;
};

SPECIALISED bool computation_gives_result(const struct computation *job) {
  return job->kind >= COMPUTE_SUMMARISE;
}

// For the kinds that give a result, computation_term is the result over element `i` alone, and
// computation_merge combines the results over two parts.
SPECIALISED struct scalar computation_term(const struct computation *job, size_t i) {
  struct scalar element = element_load(job->dtype, job->target, i);
  if (job->kind == COMPUTE_SUMMARISE) {
    return element;
  }
  if (job->kind == COMPUTE_FIND) {
    return scalar_integer(false, element_same(element, job->value) ? job->first + i : UINT64_MAX);
  }
  struct scalar other = element_load(job->dtype, job->source, i);
  if (job->kind == COMPUTE_DOT) {
    return element_multiply_wide(job->dtype, element, other);
  }
  return scalar_integer(false, !element_close(element, other, job->rtol, job->atol));
}

SPECIALISED struct scalar computation_merge(const struct computation *job, struct scalar a,
                                            struct scalar b) {
  if (job->kind == COMPUTE_FIND) {
    return a.bits < b.bits ? a : b;
  }
  return job->kind != COMPUTE_COMPARE ? element_summarise(job->dtype, job->op, a, b)
                                      : scalar_integer(false, a.bits + b.bits);
}
