// Local operations on CUDA tensors: by our kernels, or through the host if those do not load.
#include "device/cuda/compute.h"

#include <pthread.h>

#include "device/accelerator.h"
#include "device/cuda/driver.h"

#define BLOCK_THREADS ((size_t)256)
#define MAP_THREADS (4096 * BLOCK_THREADS)
// An H100 keeps about this many threads in flight.
#define FOLD_THREADS (1024 * BLOCK_THREADS)
#define FOLD_ELEMENTS_EACH 64
// Each pass over a fold's partial results leaves this many times fewer, down to those of one block.
#define MERGE_FACTOR 32

static CUfunction map_kernel, rows_kernel, fold_kernel, merge_kernel;
static struct error load_error;

static void load_kernels(void) {
  struct error *error = &load_error;
  CUmodule module;
  if (!*cuda_ptx) {
    error_set(error, "this build had no nvcc");
  } else if (DRIVER(error, cuModuleLoadData, &module, cuda_ptx) &&
             DRIVER(error, cuModuleGetFunction, &map_kernel, module, "distrun_map") &&
             DRIVER(error, cuModuleGetFunction, &rows_kernel, module, "distrun_copy_rows") &&
             DRIVER(error, cuModuleGetFunction, &merge_kernel, module, "distrun_merge")) {
    (void)DRIVER(error, cuModuleGetFunction, &fold_kernel, module, "distrun_fold");
  }
}

bool cuda_load_kernels(struct error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_kernels);
  *error = load_error;
  return fold_kernel != NULL;
}

static bool has_kernels(void) {
  static bool has_tried;
  struct error error;
  if (!has_tried && !cuda_load_kernels(&error)) {
    accelerator_note_missing_kernels(&error);
  }
  has_tried = true;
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
  struct allocation on_device;
  if (!device_cuda.allocate(&on_device, threads * sizeof *result, error)) {
    return false;
  }
  bool done = launch(fold_kernel, threads, (void *[]){(void *)job, &on_device.data}, error);
  for (size_t count = threads; done && count > BLOCK_THREADS; count = threads) {
    threads = size_round_up(count / MERGE_FACTOR, BLOCK_THREADS);
    done = launch(merge_kernel, threads, (void *[]){(void *)job, &on_device.data, &count}, error);
  }
  struct scalar partials[BLOCK_THREADS];
  done = done && device_cuda.download(partials, on_device.data, sizeof partials, error);
  for (size_t i = 0; done && i < BLOCK_THREADS; i++) {
    *result = i == 0 ? partials[0] : computation_merge(job, *result, partials[i]);
  }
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
  if (!has_kernels()) {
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
  if (rows->count == 1 || !has_kernels()) {
    return device_copy_each_row(&device_cuda, rows, error);
  }
  // The largest power of two, up to 8, that divides every address and length.
  size_t unit =
      (size_t)1 << __builtin_ctzl((uintptr_t)rows->target | (uintptr_t)rows->source | rows->width |
                                  rows->target_pitch | rows->source_pitch | 8);
  return launch(rows_kernel, threads_for(rows->count * rows->width / unit),
                (void *[]){(void *)rows, &unit}, error);
}
