// Local operations on CUDA tensors: by our kernels, or through the host if this build has none or
// the driver is older than the nvcc that made them.
#include "device/cuda/compute.h"

#include <stdlib.h>

#include "device/accelerator.h"
#include "device/cuda/driver.h"

#define BLOCK_THREADS ((size_t)256)
#define MAP_THREADS (4096 * BLOCK_THREADS)
// Each of these threads leaves a partial result, which the host fetches.
#define FOLD_THREADS (128 * BLOCK_THREADS)
#define FOLD_ELEMENTS_EACH 64

static CUfunction map_kernel, rows_kernel, fold_kernel;

bool cuda_has_kernels(void) {
  static bool tried;
  CUmodule module;
  if (!tried && *cuda_ptx && driver.cuModuleLoadData(&module, cuda_ptx) == CUDA_SUCCESS &&
      driver.cuModuleGetFunction(&map_kernel, module, "distrun_map") == CUDA_SUCCESS &&
      driver.cuModuleGetFunction(&rows_kernel, module, "distrun_copy_rows") == CUDA_SUCCESS) {
    driver.cuModuleGetFunction(&fold_kernel, module, "distrun_fold");
  }
  tried = true;
  return fold_kernel != NULL;
}

static size_t threads_for(size_t count) {
  return size_min(size_round_up(count, BLOCK_THREADS), MAP_THREADS);
}

static bool launch(CUfunction kernel, size_t threads, void **parameters, struct error *error) {
  return DRIVER(error, cuLaunchKernel, kernel, (unsigned)(threads / BLOCK_THREADS), 1, 1,
                BLOCK_THREADS, 1, 1, 0, accelerator_stream(), parameters, NULL);
}

static bool fold(const struct computation *job, struct scalar *result, struct error *error) {
  size_t threads =
      size_min(size_round_up(job->count / FOLD_ELEMENTS_EACH + 1, BLOCK_THREADS), FOLD_THREADS);
  size_t used = size_min(threads, job->count);
  struct allocation on_device;
  if (!device_cuda.allocate(&on_device, used * sizeof *result, error)) {
    return false;
  }
  struct scalar *partials = memory_zeroed(used, sizeof *partials);
  bool done = launch(fold_kernel, threads, (void *[]){(void *)job, &on_device.data}, error) &&
              device_cuda.download(partials, on_device.data, on_device.bytes, error);
  *result = partials[0];
  for (size_t i = 1; i < used; i++) {
    *result = computation_merge(job, *result, partials[i]);
  }
  free(partials);
  device_cuda.release(&on_device);
  return done;
}

bool cuda_compute(const struct computation *job, struct scalar *result, struct error *error) {
  if (job->count == 0) {
    return true;
  }
  if (!accelerator_enter(error)) {
    return false;
  }
  if (!cuda_has_kernels()) {
    return accelerator_compute_through_host(job, result, error);
  }
  if (computation_gives_result(job)) {
    return fold(job, result, error);
  }
  return launch(map_kernel, threads_for(job->count), (void *[]){(void *)job}, error);
}

bool cuda_copy_rows(const struct rows *rows, struct error *error) {
  if (!accelerator_enter(error)) {
    return false;
  }
  if (rows->count == 1 || !cuda_has_kernels()) {
    return device_copy_each_row(&device_cuda, rows, error);
  }
  // The largest power of two, up to 8, that divides every address and length.
  size_t unit =
      (size_t)1 << __builtin_ctzl((uintptr_t)rows->target | (uintptr_t)rows->source | rows->width |
                                  rows->target_pitch | rows->source_pitch | 8);
  return launch(rows_kernel, threads_for(rows->count * rows->width / unit),
                (void *[]){(void *)rows, &unit}, error);
}
