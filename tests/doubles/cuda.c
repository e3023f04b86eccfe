// A double of the CUDA driver. It runs the source of our kernels on its stream threads.
// It takes the PTX that a driver for CUDA 11.4 does, on a GPU of sm_70. The fault "one_model=1"
// gives all devices the same name.
#include "device/cuda/api.h"
#include "runtime.h"

#include <stdlib.h>

static _Thread_local size_t thread_index, thread_count;
#define KERNEL static
#define UNROLLED
#define THREAD_INDEX thread_index
#define THREAD_COUNT thread_count
#include "device/cuda/kernels.h"

#define X(name, parameters) CUresult name parameters;
CUDA_FUNCTIONS(X)
#undef X

enum {
  INVALID_VALUE = 1,
  INVALID_DEVICE = 101,
  NO_BINARY_FOR_GPU = 209,
  UNSUPPORTED_PTX = 222,
  NOT_FOUND = 500
};

static char contexts[RUNTIME_DEVICE_LIMIT];

static void *pointer_of(CUdeviceptr address) {
  void *pointer;
  memcpy(&pointer, &address, sizeof pointer);
  return pointer;
}

CUresult cuInit(unsigned flags) {
  MAY_FAIL();
  if (runtime_init("CUDA")) {
    runtime_filter(getenv("CUDA_VISIBLE_DEVICES"));
  }
  return runtime_visible.count > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "an error of the double";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  STARTED();
  *count = runtime_visible.count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  STARTED();
  *device = ordinal;
  return ordinal >= 0 && ordinal < runtime_visible.count ? CUDA_SUCCESS : INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device) {
  STARTED();
  text_format(name, (size_t)capacity, "Double %d",
              double_fault("one_model") > 0 ? 0 : runtime_visible.physical[device]);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *address, int capacity, CUdevice device) {
  STARTED();
  text_format(address, (size_t)capacity, "0000:%02X:00.0", runtime_visible.physical[device] + 0xa0);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
  STARTED();
  *bytes = DOUBLE_DEVICE_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  STARTED();
  memset(uuid, runtime_visible.physical[device] + 16, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  STARTED();
  *context = (CUcontext)&contexts[runtime_visible.physical[device]];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  STARTED();
  double_set_current_device(context ? (int)((char *)context - contexts) : -1);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
  IN_CONTEXT();
  RULE(bytes > 0, "cuMemAlloc of nothing");
  *address = (uintptr_t)double_allocate(bytes);
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  IN_CONTEXT();
  double_free(pointer_of(address));
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *left, size_t *total) {
  IN_CONTEXT();
  *left = double_bytes_free();
  *total = DOUBLE_DEVICE_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
  IN_CONTEXT();
  return (*memory = runtime_pin(bytes)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  IN_CONTEXT();
  runtime_copy(pointer_of(to), from, bytes, 1, stream);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT();
  runtime_copy(to, pointer_of(from), bytes, 2, stream);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT();
  runtime_copy(pointer_of(to), pointer_of(from), bytes, 3, stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT();
  *stream = (CUstream)double_new_stream();
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  IN_CONTEXT();
  return runtime_is_idle(stream) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT();
  double_wait((void *)stream, double_enqueued((void *)stream));
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  IN_CONTEXT();
  runtime_stream_wait_event(stream, event);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT();
  *event = runtime_new_event(!(flags & CU_EVENT_DISABLE_TIMING));
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT();
  runtime_record(event, stream);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  IN_CONTEXT();
  return runtime_event_elapsed(milliseconds, start, end) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventQuery(CUevent event) {
  IN_CONTEXT();
  return runtime_has_happened(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuModuleLoadData(CUmodule *module, const void *ptx) {
  IN_CONTEXT();
  if (strtod(strstr(ptx, "\n.version ") + strlen("\n.version "), NULL) > 7.4) {
    return UNSUPPORTED_PTX;
  }
  if (strtol(strstr(ptx, "\n.target sm_") + strlen("\n.target sm_"), NULL, 10) > 70) {
    return NO_BINARY_FOR_GPU;
  }
  *module = (CUmodule)ptx;
  return CUDA_SUCCESS;
}

// A function's handle is the address of its name in the PTX.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT();
  char entry[64];
  text_format(entry, sizeof entry, ".entry %s(", name);
  *function = (CUfunction)strstr((const char *)module, entry);
  return *function ? CUDA_SUCCESS : NOT_FOUND;
}

struct launch {
  struct computation job;
  struct scalar *partials; // only for distrun_fold and distrun_merge
  size_t merged;           // only for distrun_merge
  size_t threads;
  struct rows rows; // this and `unit` only for distrun_copy_rows
  size_t unit;
};

static void run_kernel(void *argument) {
  const struct launch *launch = argument;
  runtime_delay();
  thread_count = launch->threads;
  for (thread_index = 0; thread_index < thread_count; thread_index++) {
    if (launch->unit) {
      distrun_copy_rows(launch->rows, launch->unit);
    } else if (launch->merged) {
      distrun_merge(launch->job, launch->partials, launch->merged);
    } else if (launch->partials) {
      distrun_fold(launch->job, launch->partials);
    } else {
      distrun_map(launch->job);
    }
  }
}

static void resolve_rows(struct launch *launch, void **parameters) {
  struct rows *rows = memcpy(&launch->rows, parameters[0], sizeof *rows);
  size_t last = rows->count - 1;
  rows->target =
      double_device_pointer(rows->target, last * rows->target_pitch + rows->width, "the rows");
  rows->source =
      double_device_pointer(rows->source, last * rows->source_pitch + rows->width, "the rows");
  launch->unit = *(size_t *)parameters[1];
}

static void resolve_computation(struct launch *launch, const char *entry, void **parameters) {
  struct computation *job = memcpy(&launch->job, parameters[0], sizeof *job);
  job->target =
      double_device_pointer(job->target, job->count * dtype_size(job->dtype), "a kernel's target");
  if (job->source) {
    job->source = double_device_pointer(job->source, job->count * dtype_size(job->source_dtype),
                                        "a kernel's source");
  }
  if (strncmp(entry, ".entry distrun_merge(", 21) == 0) {
    launch->merged = *(size_t *)parameters[2];
    RULE(launch->merged >= launch->threads, "a merge has more threads than results");
  }
  if (launch->merged || strncmp(entry, ".entry distrun_fold(", 20) == 0) {
    size_t bytes = size_max(launch->threads, launch->merged) * sizeof *launch->partials;
    launch->partials = double_device_pointer(*(void **)parameters[1], bytes, "a kernel's results");
  }
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
  IN_CONTEXT();
  if (grid_x == 0 || block_x == 0 || block_x > 1024 || grid_y * grid_z * block_y * block_z != 1) {
    return INVALID_VALUE;
  }
  struct launch launch = {.threads = (size_t)grid_x * block_x};
  if (strncmp((const char *)function, ".entry distrun_copy_rows(", 25) == 0) {
    resolve_rows(&launch, parameters);
  } else {
    resolve_computation(&launch, (const char *)function, parameters);
  }
  double_enqueue((void *)stream, run_kernel, &launch, sizeof launch);
  return CUDA_SUCCESS;
}
