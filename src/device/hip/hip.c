// AMD GPUs as a device, on the HIP runtime.
#include <stdlib.h>
#include <string.h>

#include "base/library.h"
#include "device/accelerator.h"
#include "device/hip/api.h"

static struct { HIP_FUNCTIONS(LIBRARY_POINTER) } hip;

#define LIBRARY_TABLE hip
static const struct library_symbol symbols[] = {HIP_FUNCTIONS(LIBRARY_SYMBOL){0}};

static struct library library = {
    .soname = "libamdhip64.so",
    .other_sonames =
        (const char *const[]){"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", NULL},
    .variable = "DISTRUN_HIP_LIBRARY",
    .directories = (const char *const[]){HIP_PLACES, NULL},
    .folders = (const char *const[]){HIP_FOLDERS, NULL},
    .symbols = symbols};

static bool check(hipError_t result, const char *call, struct error *error) {
  return result == hipSuccess || error_set(error, "%s failed: %s (HIP error %u)", call,
                                           hip.hipGetErrorString(result), result);
}
#define HIP(name, ...) check(hip.name(__VA_ARGS__), #name, error)

static bool is_installed(struct error *error) { return library_is_installed(&library, error); }

// The runtime itself reads ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES. When there is no device,
// older runtimes report hipErrorInvalidDevice.
static bool count_devices(int *count, struct error *error) {
  *count = 0;
  // Recent versions of RCCL refuse to start on some GPUs without this. The runtime reads it once.
  if (!getenv("HSA_NO_SCRATCH_RECLAIM")) {
    setenv("HSA_NO_SCRATCH_RECLAIM", "1", 0);
  }
  if (!library_load(&library, error)) {
    return false;
  }
  hipError_t result = hip.hipInit(0);
  const char *call = "hipInit";
  if (result == hipSuccess) {
    call = "hipGetDeviceCount";
    result = hip.hipGetDeviceCount(count);
  }
  return result == hipErrorNoDevice || result == hipErrorInvalidDevice ||
         check(result, call, error);
}

// HIP's UUID is usually 16 hexadecimal digits as text, which ROCR_VISIBLE_DEVICES accepts after
// "GPU-". Any other UUID is taken as 16 bytes.
static bool describe(int index, struct device_description *description, struct error *error) {
  hipUUID uuid;
  if (hip.hipDeviceGetUuid && hip.hipDeviceGetUuid(&uuid, index) == hipSuccess && *uuid.bytes) {
    text_format(description->uuid, sizeof description->uuid, "GPU-%.16s", uuid.bytes);
    if (strspn(description->uuid + 4, "0123456789abcdefABCDEF") < sizeof uuid.bytes) {
      device_set_uuid(description, "GPU-", uuid.bytes);
    }
  }
  return HIP(hipDeviceGetName, description->name, sizeof description->name, index) &&
         HIP(hipDeviceGetPCIBusId, description->pci, sizeof description->pci, index) &&
         HIP(hipDeviceTotalMem, &description->memory, index);
}

static bool enter(int index, struct error *error) {
  int count;
  return count_devices(&count, error) && HIP(hipSetDevice, index);
}

static bool allocate_memory(void **data, size_t bytes, struct error *error) {
  hipError_t result = hip.hipMalloc(data, bytes);
  size_t left;
  size_t total;
  if (result == hipErrorOutOfMemory && hip.hipMemGetInfo(&left, &total) == hipSuccess) {
    return accelerator_report_full(left, total, error);
  }
  return check(result, "hipMalloc", error);
}

static void free_memory(void *data) { hip.hipFree(data); }

static bool allocate_pinned(void **host, size_t bytes, struct error *error) {
  return HIP(hipHostMalloc, host, bytes, 0);
}

static bool copy(void *target, const void *source, size_t bytes, enum direction direction,
                 void *stream, struct error *error) {
  return HIP(hipMemcpyAsync, target, source, bytes, direction, stream);
}

static bool copy_rows(const struct rows *rows, struct error *error) {
  if (rows->count == 1) { // a single row has no pitch
    return device_copy_each_row(&device_rocm, rows, error);
  }
  return accelerator_enter(error) &&
         HIP(hipMemcpy2DAsync, rows->target, rows->target_pitch, rows->source, rows->source_pitch,
             rows->width, rows->count, hipMemcpyDeviceToDevice, accelerator_stream());
}

static bool new_stream(void **stream, struct error *error) {
  return HIP(hipStreamCreateWithFlags, (hipStream_t *)stream, hipStreamNonBlocking);
}

static bool query_stream(void *stream, bool *is_idle, struct error *error) {
  hipError_t result = hip.hipStreamQuery(stream);
  *is_idle = result == hipSuccess;
  return result == hipErrorNotReady || check(result, "hipStreamQuery", error);
}

static bool stream_wait_event(void *stream, void *until_event, struct error *error) {
  return HIP(hipStreamWaitEvent, stream, until_event, 0);
}

static bool new_event(void **event, bool is_timed, struct error *error) {
  return HIP(hipEventCreateWithFlags, (hipEvent_t *)event, is_timed ? 0 : hipEventDisableTiming);
}

static bool record_event(void *event, void *stream, struct error *error) {
  return HIP(hipEventRecord, event, stream);
}

static bool query_event(void *event, bool *has_happened, struct error *error) {
  hipError_t result = hip.hipEventQuery(event);
  *has_happened = result == hipSuccess;
  return result == hipErrorNotReady || check(result, "hipEventQuery", error);
}

static bool event_elapsed(float *milliseconds, void *start, void *end, struct error *error) {
  return HIP(hipEventElapsedTime, milliseconds, start, end);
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
};

const struct device device_rocm = {
    .type = "rocm",
    .accelerator = &accelerator,
    .is_installed = is_installed,
    .count = count_devices,
    .describe = describe,
    ACCELERATOR_MEMORY,
    .copy_rows = copy_rows,
    .compute = accelerator_compute_through_host,
};
