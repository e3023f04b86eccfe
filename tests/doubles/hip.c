// A double of the HIP runtime.
#include <stdlib.h>

#include "device/hip/api.h"
#include "runtime.h"

#define X(result, name, parameters, optional) result name parameters;
HIP_FUNCTIONS(X)
#undef X

enum { INVALID_PITCH = 12 };

const char *hipGetErrorString(hipError_t error) { return "an error of the double"; }

hipError_t hipInit(unsigned flags) {
  MAY_FAIL();
  if (runtime_init("HIP")) {
    RULE(getenv("HSA_NO_SCRATCH_RECLAIM"), "RCCL may need HSA_NO_SCRATCH_RECLAIM to be set by now");
    const char *own = getenv("HIP_VISIBLE_DEVICES");
    runtime_filter(getenv("ROCR_VISIBLE_DEVICES"));
    runtime_filter(own ? own : getenv("CUDA_VISIBLE_DEVICES"));
  }
  return runtime_visible.count > 0 ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipGetDeviceCount(int *count) {
  STARTED();
  *count = runtime_visible.count;
  return hipSuccess;
}

hipError_t hipDeviceGetName(char *name, int capacity, int device) {
  STARTED();
  text_format(name, (size_t)capacity, "HIP double %d", runtime_visible.physical[device]);
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char *address, int capacity, int device) {
  STARTED();
  text_format(address, (size_t)capacity, "0000:%02x:00.0", runtime_visible.physical[device] + 0xc0);
  return hipSuccess;
}

hipError_t hipDeviceTotalMem(size_t *bytes, int device) {
  STARTED();
  *bytes = DOUBLE_DEVICE_BYTES;
  return hipSuccess;
}

hipError_t hipDeviceGetUuid(hipUUID *uuid, int device) {
  STARTED();
  memset(uuid, '0' + runtime_visible.physical[device], sizeof *uuid);
  return hipSuccess;
}

hipError_t hipSetDevice(int device) {
  STARTED();
  if (device < 0 || device >= runtime_visible.count) {
    return hipErrorInvalidDevice;
  }
  double_set_current_device(runtime_visible.physical[device]);
  return hipSuccess;
}

hipError_t hipMalloc(void **data, size_t bytes) {
  IN_CONTEXT();
  return (*data = double_allocate(bytes)) ? hipSuccess : hipErrorOutOfMemory;
}

hipError_t hipFree(void *data) {
  IN_CONTEXT();
  double_free(data);
  return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *left, size_t *total) {
  IN_CONTEXT();
  *left = double_bytes_free();
  *total = DOUBLE_DEVICE_BYTES;
  return hipSuccess;
}

hipError_t hipHostMalloc(void **memory, size_t bytes, unsigned flags) {
  IN_CONTEXT();
  return (*memory = runtime_pin(bytes)) ? hipSuccess : hipErrorOutOfMemory;
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  IN_CONTEXT();
  runtime_copy(to, from, bytes, kind, stream);
  return hipSuccess;
}

hipError_t hipMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                            size_t width, size_t height, hipMemcpyKind kind, hipStream_t stream) {
  IN_CONTEXT();
  if (width > to_pitch || width > from_pitch) {
    return INVALID_PITCH;
  }
  for (size_t row = 0; row < height; row++) {
    runtime_copy((char *)to + row * to_pitch, (const char *)from + row * from_pitch, width, kind,
                 stream);
  }
  return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  IN_CONTEXT();
  *stream = (hipStream_t)double_new_stream();
  return hipSuccess;
}

hipError_t hipStreamQuery(hipStream_t stream) {
  IN_CONTEXT();
  return runtime_is_idle(stream) ? hipSuccess : hipErrorNotReady;
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  IN_CONTEXT();
  runtime_stream_wait_event(stream, event);
  return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  IN_CONTEXT();
  *event = runtime_new_event(!(flags & hipEventDisableTiming));
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  IN_CONTEXT();
  runtime_record(event, stream);
  return hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t event) {
  IN_CONTEXT();
  return runtime_has_happened(event) ? hipSuccess : hipErrorNotReady;
}

hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end) {
  IN_CONTEXT();
  return runtime_event_elapsed(milliseconds, start, end) ? hipSuccess : hipErrorNotReady;
}
