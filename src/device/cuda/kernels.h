// The kernels of the local tensor operations. They are grid-stride loops over the same element
// functions as the CPU's, and their threads share nothing. So the test double of the driver runs
// this very source on the host. The including file defines KERNEL, UNROLLED, THREAD_INDEX and
// THREAD_COUNT.
#pragma once

#include "device/computation.h"

#define VECTOR_BYTES 16

// What one instruction loads or stores. The element functions reach its lanes through `bytes`.
union __attribute__((aligned(VECTOR_BYTES))) vector {
  uint64_t halves[2];
  char bytes[VECTOR_BYTES];
};

// How many vectors of the job the vector loops take. Single elements follow them.
SPECIALISED size_t count_vectors(const struct computation *job) {
  bool has_vector_loop =
      job->kind == COMPUTE_FILL || (job->kind == COMPUTE_SUMMARISE && job->op == OP_SUM) ||
      (job->kind == COMPUTE_COMBINE && (job->op == OP_SUM || job->op == OP_PROD) &&
       (!job->source || job->source_dtype == job->dtype));
  bool is_aligned = ((uintptr_t)job->target | (uintptr_t)job->source) % VECTOR_BYTES == 0;
  return has_vector_loop && is_aligned ? job->count * dtype_size(job->dtype) / VECTOR_BYTES : 0;
}

SPECIALISED size_t first_single_element(const struct computation *job) {
  return count_vectors(job) * VECTOR_BYTES / dtype_size(job->dtype);
}

// The job's value in every lane.
SPECIALISED union vector repeat_value(enum dtype dtype, const struct computation *job) {
  union vector repeated;
  UNROLLED for (size_t lane = 0; lane < VECTOR_BYTES / dtype_size(dtype); lane++) {
    element_store(dtype, repeated.bytes, lane, job->value);
  }
  return repeated;
}

SPECIALISED void combine_vectors(enum dtype dtype, enum op op, const struct computation *job,
                                 size_t count) {
  for (size_t i = THREAD_INDEX; i < count; i += THREAD_COUNT) {
    union vector target = ((const union vector *)job->target)[i];
    union vector source = job->source ? ((const union vector *)job->source)[i] : target;
    UNROLLED for (size_t lane = 0; lane < VECTOR_BYTES / dtype_size(dtype); lane++) {
      struct scalar operand = element_load(dtype, source.bytes, lane);
      operand.real = job->source ? operand.real : job->value.real;
      operand.bits = job->source ? operand.bits : job->value.bits;
      element_store(dtype, target.bytes, lane,
                    element_combine(dtype, op, element_load(dtype, target.bytes, lane), operand));
    }
    ((union vector *)job->target)[i] = target;
  }
}

SPECIALISED void map_vectors(enum dtype dtype, const struct computation *job, size_t count) {
  if (job->kind == COMPUTE_COMBINE) {
    combine_vectors(dtype, job->op == OP_SUM ? OP_SUM : OP_PROD, job, count);
    return;
  }
  union vector filled = repeat_value(dtype, job);
  for (size_t i = THREAD_INDEX; i < count; i += THREAD_COUNT) {
    ((union vector *)job->target)[i] = filled;
  }
}

// For the kinds of computation that write the target.
KERNEL void distrun_map(struct computation job) {
  size_t vectors = count_vectors(&job);
#define X(NAME)                                                                                    \
  if (vectors > 0 && job.dtype == DTYPE_##NAME) {                                                  \
    map_vectors(DTYPE_##NAME, &job, vectors);                                                      \
  }
  DTYPES(X)
#undef X
  for (size_t i = first_single_element(&job) + THREAD_INDEX; i < job.count; i += THREAD_COUNT) {
    struct scalar value = job.source ? element_load(job.source_dtype, job.source, i) : job.value;
    if (job.kind == COMPUTE_ARANGE) {
      value = scalar_integer(true, job.first + i);
    } else if (job.kind == COMPUTE_RANDOM) {
      value = element_random(job.dtype, job.seed, job.first + i);
    } else if (job.kind == COMPUTE_COMBINE) {
      value = element_combine(job.dtype, job.op, element_load(job.dtype, job.target, i), value);
    } else if (job.kind == COMPUTE_APPLY) {
      value = element_apply(job.dtype, job.function, element_load(job.dtype, job.target, i), value,
                            job.scale);
    }
    element_store(job.dtype, job.target, i, value);
  }
}

SPECIALISED struct scalar sum_vectors(enum dtype dtype, const void *data, size_t count,
                                      struct scalar total) {
  for (size_t i = THREAD_INDEX; i < count; i += THREAD_COUNT) {
    union vector vector = ((const union vector *)data)[i];
    UNROLLED for (size_t lane = 0; lane < VECTOR_BYTES / dtype_size(dtype); lane++) {
      total = element_summarise(dtype, OP_SUM, total, element_load(dtype, vector.bytes, lane));
    }
  }
  return total;
}

// A result that changes no other when the two are merged. That of a sum of reals is minus zero.
SPECIALISED struct scalar neutral_result(const struct computation *job) {
  if (job->kind == COMPUTE_COMPARE) {
    return scalar_integer(false, 0);
  }
  if (job->kind == COMPUTE_FIND || job->op != OP_SUM) {
    return computation_term(job, 0);
  }
  return element_zero(job->dtype);
}

// For the kinds of computation that give a result. Each thread leaves the result over its elements
// in `partials`.
KERNEL void distrun_fold(struct computation job, struct scalar *partials) {
  size_t vectors = count_vectors(&job);
  struct scalar total = neutral_result(&job);
#define X(NAME)                                                                                    \
  if (job.dtype == DTYPE_##NAME) {                                                                 \
    total = sum_vectors(DTYPE_##NAME, job.target, vectors, total);                                 \
  }
  DTYPES(X)
#undef X
  for (size_t i = first_single_element(&job) + THREAD_INDEX; i < job.count; i += THREAD_COUNT) {
    total = computation_merge(&job, total, computation_term(&job, i));
  }
  partials[THREAD_INDEX] = total;
}

// Merges `count` partial results into as many as there are threads, which must be no more.
KERNEL void distrun_merge(struct computation job, struct scalar *partials, size_t count) {
  struct scalar total = partials[THREAD_INDEX];
  for (size_t i = THREAD_INDEX + THREAD_COUNT; i < count; i += THREAD_COUNT) {
    total = computation_merge(&job, total, partials[i]);
  }
  partials[THREAD_INDEX] = total;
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
