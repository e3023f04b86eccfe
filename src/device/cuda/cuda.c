// NVIDIA GPUs as a device, on the driver API.
#include "device/accelerator.h"
#include "device/cuda/compute.h"
#include "device/cuda/driver.h"

static bool is_installed(struct problem *problem) {
  return library_is_installed(&driver_library, problem);
}

// The driver itself reads CUDA_VISIBLE_DEVICES, so every form of it means what it does elsewhere.
static bool count_devices(int *count, struct problem *problem) {
  *count = 0;
  if (!library_load(&driver_library, problem)) {
    return false;
  }
  CUresult result = driver.cuInit(0);
  return result == CUDA_ERROR_NO_DEVICE ||
         (driver_check(result, "cuInit", problem) && DRIVER(problem, cuDeviceGetCount, count));
}

static bool describe(int index, struct device_description *description, struct problem *problem) {
  CUdevice device;
  CUuuid uuid = {0};
  bool described =
      DRIVER(problem, cuDeviceGet, &device, index) &&
      DRIVER(problem, cuDeviceGetName, description->name, sizeof description->name, device) &&
      DRIVER(problem, cuDeviceGetPCIBusId, description->pci, sizeof description->pci, device) &&
      DRIVER(problem, cuDeviceTotalMem_v2, &description->memory, device) &&
      DRIVER(problem, cuDeviceGetUuid_v2, &uuid, device);
  device_set_uuid(description, "GPU-", uuid.bytes);
  return described;
}

// We use the primary context, which NCCL and cuBLAS use too.
static bool enter(int index, struct problem *problem) {
  static CUcontext context;
  int count;
  CUdevice device;
  return (context ||
          (count_devices(&count, problem) && DRIVER(problem, cuDeviceGet, &device, index) &&
           DRIVER(problem, cuDevicePrimaryCtxRetain, &context, device))) &&
         DRIVER(problem, cuCtxSetCurrent, context);
}

static bool acquire(void **data, size_t bytes, struct problem *problem) {
  CUdeviceptr address = 0;
  CUresult result = driver.cuMemAlloc_v2(&address, bytes);
  memcpy(data, &address, sizeof *data);
  size_t left;
  size_t total;
  return result == CUDA_ERROR_OUT_OF_MEMORY && driver.cuMemGetInfo_v2(&left, &total) == CUDA_SUCCESS
             ? accelerator_is_full(left, total, problem)
             : driver_check(result, "cuMemAlloc", problem);
}

static void give_back(void *data) { driver.cuMemFree_v2((uintptr_t)data); }

static bool pin(void **host, size_t bytes, struct problem *problem) {
  return DRIVER(problem, cuMemHostAlloc, host, bytes, 0);
}

static bool copy(void *target, const void *source, size_t bytes, enum direction direction,
                 void *stream, struct problem *problem) {
  CUdeviceptr to = (uintptr_t)target;
  CUdeviceptr from = (uintptr_t)source;
  switch (direction) {
  case DIRECTION_TO_DEVICE:
    return DRIVER(problem, cuMemcpyHtoDAsync_v2, to, source, bytes, stream);
  case DIRECTION_TO_HOST:
    return DRIVER(problem, cuMemcpyDtoHAsync_v2, target, from, bytes, stream);
  default:
    return DRIVER(problem, cuMemcpyDtoDAsync_v2, to, from, bytes, stream);
  }
}

static bool new_stream(void **stream, struct problem *problem) {
  return DRIVER(problem, cuStreamCreate, (CUstream *)stream, CU_STREAM_NON_BLOCKING);
}

static bool query_stream(void *stream, bool *is_idle, struct problem *problem) {
  CUresult result = driver.cuStreamQuery(stream);
  *is_idle = result == CUDA_SUCCESS;
  return result == CUDA_ERROR_NOT_READY || driver_check(result, "cuStreamQuery", problem);
}

static bool finish_stream(void *stream, struct problem *problem) {
  return DRIVER(problem, cuStreamSynchronize, stream);
}

static bool hold_stream(void *stream, void *until_event, struct problem *problem) {
  return DRIVER(problem, cuStreamWaitEvent, stream, until_event, 0);
}

static bool new_event(void **event, bool is_timed, struct problem *problem) {
  return DRIVER(problem, cuEventCreate, (CUevent *)event, is_timed ? 0 : CU_EVENT_DISABLE_TIMING);
}

static bool record_event(void *event, void *stream, struct problem *problem) {
  return DRIVER(problem, cuEventRecord, event, stream);
}

static bool finish_event(void *event, struct problem *problem) {
  return DRIVER(problem, cuEventSynchronize, event);
}

static bool time_between(float *milliseconds, void *start, void *end, struct problem *problem) {
  return DRIVER(problem, cuEventElapsedTime, milliseconds, start, end);
}

static const struct accelerator accelerator = {
    .enter = enter,
    .acquire = acquire,
    .give_back = give_back,
    .pin = pin,
    .copy = copy,
    .new_stream = new_stream,
    .query_stream = query_stream,
    .finish_stream = finish_stream,
    .hold_stream = hold_stream,
    .new_event = new_event,
    .record_event = record_event,
    .finish_event = finish_event,
    .time_between = time_between,
    .has_kernels = cuda_has_kernels,
};

const struct device device_cuda = {
    .type = "cuda",
    .accelerator = &accelerator,
    .is_installed = is_installed,
    .count = count_devices,
    .describe = describe,
    ACCELERATOR_MEMORY,
    .copy_rows = cuda_copy_rows,
    .compute = cuda_compute,
};
