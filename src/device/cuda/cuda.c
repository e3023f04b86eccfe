// NVIDIA GPUs as a device, on the driver API.
#include "device/accelerator.h"
#include "device/cuda/compute.h"
#include "device/cuda/cublas.h"
#include "device/cuda/driver.h"

static bool is_installed(struct error *error) {
  return library_is_installed(&driver_library, error);
}

// The driver itself reads CUDA_VISIBLE_DEVICES, so every form of that variable means the same as in
// other programs.
static bool count_devices(int *count, struct error *error) {
  *count = 0;
  if (!library_load(&driver_library, error)) {
    return false;
  }
  CUresult result = driver.cuInit(0);
  return result == CUDA_ERROR_NO_DEVICE ||
         (driver_check(result, "cuInit", error) && DRIVER(error, cuDeviceGetCount, count));
}

static bool describe(int index, struct device_description *description, struct error *error) {
  CUdevice device;
  CUuuid uuid = {0};
  bool described =
      DRIVER(error, cuDeviceGet, &device, index) &&
      DRIVER(error, cuDeviceGetName, description->name, sizeof description->name, device) &&
      DRIVER(error, cuDeviceGetPCIBusId, description->pci, sizeof description->pci, device) &&
      DRIVER(error, cuDeviceTotalMem_v2, &description->memory, device) &&
      DRIVER(error, cuDeviceGetUuid_v2, &uuid, device);
  device_set_uuid(description, strstr(description->name, " MIG ") ? "MIG-" : "GPU-", uuid.bytes);
  return described;
}

// We use the primary context, which NCCL and cuBLAS use too.
static bool enter(int index, struct error *error) {
  static CUcontext context;
  int count;
  CUdevice device;
  return (context || (count_devices(&count, error) && DRIVER(error, cuDeviceGet, &device, index) &&
                      DRIVER(error, cuDevicePrimaryCtxRetain, &context, device))) &&
         DRIVER(error, cuCtxSetCurrent, context);
}

static bool allocate_memory(void **data, size_t bytes, struct error *error) {
  CUdeviceptr address = 0;
  CUresult result = driver.cuMemAlloc_v2(&address, bytes);
  memcpy(data, &address, sizeof *data);
  size_t left;
  size_t total;
  if (result == CUDA_ERROR_OUT_OF_MEMORY && driver.cuMemGetInfo_v2(&left, &total) == CUDA_SUCCESS) {
    return accelerator_report_full(left, total, error);
  }
  return driver_check(result, "cuMemAlloc", error);
}

static void free_memory(void *data) { driver.cuMemFree_v2((uintptr_t)data); }

static bool allocate_pinned(void **host, size_t bytes, struct error *error) {
  return DRIVER(error, cuMemHostAlloc, host, bytes, 0);
}

static bool copy(void *target, const void *source, size_t bytes, enum direction direction,
                 void *stream, struct error *error) {
  CUdeviceptr to = (uintptr_t)target;
  CUdeviceptr from = (uintptr_t)source;
  switch (direction) {
  case DIRECTION_TO_DEVICE:
    return DRIVER(error, cuMemcpyHtoDAsync_v2, to, source, bytes, stream);
  case DIRECTION_TO_HOST:
    return DRIVER(error, cuMemcpyDtoHAsync_v2, target, from, bytes, stream);
  default:
    return DRIVER(error, cuMemcpyDtoDAsync_v2, to, from, bytes, stream);
  }
}

static bool new_stream(void **stream, struct error *error) {
  return DRIVER(error, cuStreamCreate, (CUstream *)stream, CU_STREAM_NON_BLOCKING);
}

static bool query_stream(void *stream, bool *is_idle, struct error *error) {
  CUresult result = driver.cuStreamQuery(stream);
  *is_idle = result == CUDA_SUCCESS;
  return result == CUDA_ERROR_NOT_READY || driver_check(result, "cuStreamQuery", error);
}

static bool stream_wait_event(void *stream, void *until_event, struct error *error) {
  return DRIVER(error, cuStreamWaitEvent, stream, until_event, 0);
}

static bool new_event(void **event, bool is_timed, struct error *error) {
  return DRIVER(error, cuEventCreate, (CUevent *)event, is_timed ? 0 : CU_EVENT_DISABLE_TIMING);
}

static bool record_event(void *event, void *stream, struct error *error) {
  return DRIVER(error, cuEventRecord, event, stream);
}

static bool query_event(void *event, bool *has_happened, struct error *error) {
  CUresult result = driver.cuEventQuery(event);
  *has_happened = result == CUDA_SUCCESS;
  return result == CUDA_ERROR_NOT_READY || driver_check(result, "cuEventQuery", error);
}

static bool event_elapsed(float *milliseconds, void *start, void *end, struct error *error) {
  return DRIVER(error, cuEventElapsedTime, milliseconds, start, end);
}

static const struct accelerator accelerator = {
    .enter = enter,
    .allocate = allocate_memory,
    .free = free_memory,
    .allocate_pinned = allocate_pinned,
    .copy = copy,
    .new_stream = new_stream,
    .query_stream = query_stream,
    .stream_wait_event = stream_wait_event,
    .new_event = new_event,
    .record_event = record_event,
    .query_event = query_event,
    .event_elapsed = event_elapsed,
    .load_kernels = cuda_load_kernels,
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
    .multiply = cublas_multiply,
};
