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

// `job` is a copy, so that the compiler knows that storing an element does not change it.
SPECIALISED void compute_as(enum dtype dtype, struct computation job, struct scalar *result) {
  switch (job.kind) {
  case COMPUTE_FILL:
    for (size_t i = 0; i < job.count; i++) {
      element_store(dtype, job.target, i, job.value);
    }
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

const struct device device_cpu = {
    .type = "cpu",
    .count = cpu_count,
    .describe = cpu_describe,
    .allocate = heap_allocate,
    .release = heap_release,
    .upload = cpu_copy,
    .download = cpu_copy,
    .copy = cpu_copy,
    .compute = cpu_compute,
    .multiply = blas_multiply,
};
