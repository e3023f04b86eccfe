// The CPU as a device.
#include <stdio.h>
#include <unistd.h>

#include "compute/kernels/kernels.h"
#include "device/cpu/blas.h"
#include "device/cpu/heap.h"
#include "device/device.h"

static bool cpu_count(int *count, struct error *error) {
  *count = 1;
  return true;
}

static bool cpu_describe(int index, struct device_description *description, struct error *error) {
  *description = (struct device_description){
      .name = "cpu", .memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE)};
  FILE *file = fopen("/proc/cpuinfo", "re");
  if (file) {
    char line[256];
    while (fgets(line, sizeof line, file) &&
           sscanf(line, "model name : %127[^\n]", description->name) != 1) {
    }
    (void)fclose(file);
  }
  return true;
}

static bool cpu_copy(void *target, const void *source, size_t bytes, struct error *error) {
  if (bytes > 0) {
    memmove(target, source, bytes);
  }
  return true;
}

SPECIALISED void fill(enum dtype dtype, struct computation job) {
  uint64_t element;
  element_store(dtype, &element, 0, job.value);
  for (size_t i = 0; i < job.count; i++) {
    memcpy((char *)job.target + i * dtype_size(dtype), &element, dtype_size(dtype));
  }
}

SPECIALISED void convert(enum dtype dtype, enum dtype source_dtype, struct computation job) {
  for (size_t i = 0; i < job.count; i++) {
    element_store(dtype, job.target, i, element_load(source_dtype, job.source, i));
  }
}

SPECIALISED void combine_with_value(enum dtype dtype, enum op op, struct computation job) {
  for (size_t i = 0; i < job.count; i++) {
    struct scalar element = element_load(dtype, job.target, i);
    element_store(dtype, job.target, i, element_combine(dtype, op, element, job.value));
  }
}

SPECIALISED struct scalar summarise(enum dtype dtype, enum op op, struct computation job) {
  struct scalar total = element_load(dtype, job.target, 0);
  for (size_t i = 1; i < job.count; i++) {
    total = element_summarise(dtype, op, total, element_load(dtype, job.target, i));
  }
  return total;
}

SPECIALISED struct scalar compare(enum dtype dtype, struct computation job) {
  uint64_t apart = 0;
  for (size_t i = 0; i < job.count; i++) {
    apart += !element_close(element_load(dtype, job.target, i), element_load(dtype, job.source, i),
                            job.rtol, job.atol);
  }
  return scalar_integer(false, apart);
}

SPECIALISED void apply(enum dtype dtype, enum element_function function, struct computation job) {
  // The compiler must know the kinds of these scalars to make vector loops.
  struct scalar value = element_zero(dtype);
  value.real = job.value.real;
  value.bits = job.value.bits;
  for (size_t i = 0; job.source && i < job.count; i++) {
    struct scalar element = element_load(dtype, job.target, i);
    element_store(
        dtype, job.target, i,
        element_apply(dtype, function, element, element_load(dtype, job.source, i), job.scale));
  }
  for (size_t i = 0; !job.source && i < job.count; i++) {
    struct scalar element = element_load(dtype, job.target, i);
    element_store(dtype, job.target, i, element_apply(dtype, function, element, value, job.scale));
  }
}

// Several sums grow side by side, so that no addition waits for the one before.
#define DOT_LANES 4

SPECIALISED struct scalar add_product(enum dtype dtype, struct scalar sum,
                                      const struct computation *job, size_t i) {
  return element_summarise(dtype, OP_SUM, sum,
                           element_multiply_wide(dtype, element_load(dtype, job->target, i),
                                                 element_load(dtype, job->source, i)));
}

SPECIALISED struct scalar dot(enum dtype dtype, struct computation job) {
  struct scalar zero = element_zero(dtype);
  struct scalar sums[DOT_LANES] = {zero, zero, zero, zero};
  size_t i = 0;
  for (; i + DOT_LANES <= job.count; i += DOT_LANES) {
#pragma GCC unroll 4
    for (size_t lane = 0; lane < DOT_LANES; lane++) {
      sums[lane] = add_product(dtype, sums[lane], &job, i + lane);
    }
  }
  for (; i < job.count; i++) {
    sums[0] = add_product(dtype, sums[0], &job, i);
  }
  return element_summarise(dtype, OP_SUM, element_summarise(dtype, OP_SUM, sums[0], sums[1]),
                           element_summarise(dtype, OP_SUM, sums[2], sums[3]));
}

SPECIALISED struct scalar find(enum dtype dtype, struct computation job) {
  for (size_t i = 0; i < job.count; i++) {
    if (element_same(element_load(dtype, job.target, i), job.value)) {
      return scalar_integer(false, job.first + i);
    }
  }
  return scalar_integer(false, UINT64_MAX);
}

// `job` is a copy, so that the compiler knows that storing an element does not change it.
SPECIALISED void compute_as(enum dtype dtype, struct computation job, struct scalar *result) {
  switch (job.kind) {
  case COMPUTE_FILL:
    fill(dtype, job);
    break;
  case COMPUTE_ARANGE:
    for (size_t i = 0; i < job.count; i++) {
      element_store(dtype, job.target, i, scalar_integer(true, job.first + i));
    }
    break;
  case COMPUTE_RANDOM:
    for (size_t i = 0; i < job.count; i++) {
      element_store(dtype, job.target, i, element_random(dtype, job.seed, job.first + i));
    }
    break;
  case COMPUTE_CONVERT:
#define X(NAME)                                                                                    \
  if (job.source_dtype == DTYPE_##NAME) {                                                          \
    convert(dtype, DTYPE_##NAME, job);                                                             \
  }
    DTYPES(X)
#undef X
    break;
  case COMPUTE_COMBINE:
    if (job.op == OP_PROD) {
      combine_with_value(dtype, OP_PROD, job);
    } else {
      combine_with_value(dtype, OP_SUM, job);
    }
    break;
  case COMPUTE_APPLY:
#define X(NAME)                                                                                    \
  if (job.function == FUNCTION_##NAME) {                                                           \
    apply(dtype, FUNCTION_##NAME, job);                                                            \
  }
    ELEMENT_FUNCTIONS(X)
#undef X
    break;
  case COMPUTE_DOT:
    *result = dot(dtype, job);
    break;
  case COMPUTE_FIND:
    *result = find(dtype, job);
    break;
  case COMPUTE_SUMMARISE:
    *result = job.op == OP_MIN   ? summarise(dtype, OP_MIN, job)
              : job.op == OP_MAX ? summarise(dtype, OP_MAX, job)
                                 : summarise(dtype, OP_SUM, job);
    break;
  case COMPUTE_COMPARE:
    *result = compare(dtype, job);
    break;
  }
}

#define X(NAME)                                                                                    \
  static void compute_##NAME(const struct computation *job, struct scalar *result) {               \
    compute_as(DTYPE_##NAME, *job, result);                                                        \
  }
DTYPES(X)
#undef X

static bool cpu_compute(const struct computation *job, struct scalar *result, struct error *error) {
  static void (*const by_dtype[])(const struct computation *, struct scalar *) = {
#define X(NAME) [DTYPE_##NAME] = compute_##NAME,
    DTYPES(X)
#undef X
  };
  if (job->kind == COMPUTE_COMBINE && job->source) {
    kernels_reduce(&(struct reduction){.dtype = job->dtype,
                                       .op = job->op,
                                       .output = job->target,
                                       .inputs = (const void *[]){job->target, job->source},
                                       .input_count = 2,
                                       .bytes = job->count * dtype_size(job->dtype)});
  } else {
    by_dtype[job->dtype](job, result);
  }
  return true;
}

SPECIALISED void copy_rows_of(size_t width, struct rows rows) {
  for (size_t i = 0; i < rows.count; i++) {
    memcpy(rows.target + i * rows.target_pitch, rows.source + i * rows.source_pitch, width);
  }
}

// A column of a matrix has rows of one element, for which a call of memcpy would cost the most.
static bool cpu_copy_rows(const struct rows *rows, struct error *error) {
  if (rows->width == 8) {
    copy_rows_of(8, *rows);
  } else if (rows->width == 4) {
    copy_rows_of(4, *rows);
  } else {
    copy_rows_of(rows->width, *rows);
  }
  return true;
}

const struct device device_cpu = {
    .type = "cpu",
    .count = cpu_count,
    .describe = cpu_describe,
    .allocate = heap_allocate,
    .release = heap_release,
    .upload = cpu_copy,
    .download = cpu_copy,
    .copy = cpu_copy,
    .copy_rows = cpu_copy_rows,
    .compute = cpu_compute,
    .multiply = blas_multiply,
};
