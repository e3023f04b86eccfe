// The kernels of the local tensor operations. They are plain grid-stride loops over the same
// element functions as the CPU's, so the test double of the driver runs this very source on the
// host. The including file defines KERNEL, THREAD_INDEX and THREAD_COUNT.
#pragma once

#include "device/computation.h"

// For the kinds of computation that write the target.
KERNEL void distrun_map(struct computation job) {
  for (size_t i = THREAD_INDEX; i < job.count; i += THREAD_COUNT) {
    struct scalar value = job.source ? element_load(job.source_dtype, job.source, i) : job.value;
    if (job.kind == COMPUTE_ARANGE) {
      value = scalar_integer(true, job.first + i);
    } else if (job.kind == COMPUTE_RANDOM) {
      value = element_random(job.dtype, job.seed, job.first + i);
    } else if (job.kind == COMPUTE_COMBINE) {
      value = element_combine(job.dtype, job.op, element_load(job.dtype, job.target, i), value);
    }
    element_store(job.dtype, job.target, i, value);
  }
}

// For the kinds of computation that give a result. Each thread that has any elements leaves the
// result over those elements in `partials`.
KERNEL void distrun_fold(struct computation job, struct scalar *partials) {
  for (size_t i = THREAD_INDEX; i < job.count;) {
    struct scalar total = computation_term(&job, i);
    for (i += THREAD_COUNT; i < job.count; i += THREAD_COUNT) {
      total = computation_merge(&job, total, computation_term(&job, i));
    }
    partials[THREAD_INDEX] = total;
  }
}

// Moves `unit` bytes at a time. `unit` must divide every address and length.
KERNEL void distrun_copy_rows(struct rows rows, size_t unit) {
  size_t width = rows.width / unit;
  for (size_t i = THREAD_INDEX; i < rows.count * width; i += THREAD_COUNT) {
    char *to = rows.target + i / width * rows.target_pitch + i % width * unit;
    const char *from = rows.source + i / width * rows.source_pitch + i % width * unit;
    if (unit == 8) {
      *(uint64_t *)to = *(const uint64_t *)from;
    } else if (unit == 4) {
      *(uint32_t *)to = *(const uint32_t *)from;
    } else if (unit == 2) {
      *(uint16_t *)to = *(const uint16_t *)from;
    } else {
      *to = *from;
    }
  }
}
