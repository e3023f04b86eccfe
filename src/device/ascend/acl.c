// Ascend NPUs as a device, on AscendCL.
#include <stdlib.h>
#include <string.h>

#include "base/library.h"
#include "device/accelerator.h"
#include "device/ascend/api.h"
#include "device/streams.h"

static struct { ACL_FUNCTIONS(LIBRARY_POINTER) } acl;

#define LIBRARY_TABLE acl
static const struct library_symbol symbols[] = {ACL_FUNCTIONS(LIBRARY_SYMBOL){0}};

static struct library library = {.soname = "libascendcl.so",
                                 .variable = "DISTRUN_ACL_LIBRARY",
                                 .directories = (const char *const[]){ACL_PLACES, NULL},
                                 .folders = (const char *const[]){"lib64", NULL},
                                 .symbols = symbols};

static bool check(aclError result, const char *call, struct error *error) {
  const char *text = result == ACL_SUCCESS ? NULL : acl.aclGetRecentErrMsg();
  return result == ACL_SUCCESS || error_set(error, "%s failed: %s (AscendCL error %d)", call,
                                            text ? text : "no message", result);
}
#define ACL(name, ...) check(acl.name(__VA_ARGS__), #name, error)

// A machine that only builds has the toolkit but not the driver's library, libascend_hal.so. That
// counts as not installed.
static bool is_installed(struct error *error) {
  return library_load(&library, error) ||
         (library.state != LIBRARY_ABSENT && !strstr(error->text, "libascend_hal.so: cannot open"));
}

// The runtime itself reads ASCEND_RT_VISIBLE_DEVICES, but it ignores an empty value, which we take
// to mean no devices.
static bool count_devices(int *count, struct error *error) {
  static bool is_initialized;
  const char *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
  *count = 0;
  if (!library_load(&library, error)) {
    return false;
  }
  if (visible && !*visible) {
    return true;
  }
  aclError result = ACL_SUCCESS;
  if (!is_initialized) {
    result = acl.aclInit(NULL);
    is_initialized = result == ACL_SUCCESS || result == ACL_ERROR_REPEAT_INITIALIZE;
  }
  if (is_initialized) {
    result = acl.aclrtGetDeviceCount((uint32_t *)count);
  }
  return result == ACL_ERROR_RT_NO_DEVICE || result == ACL_ERROR_RT_INVALID_DEVICEID ||
         check(result, is_initialized ? "aclrtGetDeviceCount" : "aclInit", error);
}

// An older runtime reports the memory only of a device that is in use, so with it the memory stays
// 0.
static bool describe(int index, struct device_description *description, struct error *error) {
  const char *name = acl.aclrtGetSocName();
  text_format(description->name, sizeof description->name, "%s", name ? name : "Ascend");
  int64_t bytes = 0;
  if (acl.aclrtGetDeviceInfo) {
    acl.aclrtGetDeviceInfo((uint32_t)index, ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE, &bytes);
  }
  description->memory = (size_t)bytes;
  aclrtUuid uuid;
  if (acl.aclrtDeviceGetUuid && acl.aclrtDeviceGetUuid(index, &uuid) == ACL_SUCCESS) {
    device_set_uuid(description, "", uuid.bytes);
  }
  return true;
}

static bool enter(int index, struct error *error) {
  int count;
  return count_devices(&count, error) && ACL(aclrtSetDevice, index);
}

static bool allocate_memory(void **data, size_t bytes, struct error *error) {
  aclError result = acl.aclrtMalloc(data, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
  size_t left;
  size_t total;
  if (result == ACL_ERROR_RT_MEMORY_ALLOCATION &&
      acl.aclrtGetMemInfo(ACL_HBM_MEM, &left, &total) == ACL_SUCCESS) {
    return accelerator_report_full(left, total, error);
  }
  return check(result, "aclrtMalloc", error);
}

static void free_memory(void *data) { acl.aclrtFree(data); }

static bool allocate_pinned(void **host, size_t bytes, struct error *error) {
  return ACL(aclrtMallocHost, host, bytes);
}

// This copy is synchronous. The asynchronous one needs addresses that are aligned to 64 bytes,
// which those of a tensor's view need not be.
static bool copy(void *target, const void *source, size_t bytes, enum direction direction,
                 void *stream, struct error *error) {
  return streams_await(stream, error) && ACL(aclrtMemcpy, target, bytes, source, bytes, direction);
}

static bool new_stream(void **stream, struct error *error) {
  return ACL(aclrtCreateStream, stream);
}

static bool query_stream(void *stream, bool *is_idle, struct error *error) {
  aclrtStreamStatus status = ACL_STREAM_STATUS_COMPLETE;
  bool asked = ACL(aclrtStreamQuery, stream, &status);
  *is_idle = asked && status == ACL_STREAM_STATUS_COMPLETE;
  return asked;
}

static bool stream_wait_event(void *stream, void *until_event, struct error *error) {
  return ACL(aclrtStreamWaitEvent, stream, until_event);
}

static bool new_event(void **event, bool is_timed, struct error *error) {
  return ACL(aclrtCreateEventExWithFlag, event, is_timed ? ACL_EVENT_TIME_LINE : ACL_EVENT_SYNC);
}

static bool record_event(void *event, void *stream, struct error *error) {
  return ACL(aclrtRecordEvent, event, stream);
}

static bool query_event(void *event, bool *has_happened, struct error *error) {
  aclrtEventRecordedStatus status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  bool asked = ACL(aclrtQueryEventStatus, event, &status);
  *has_happened = asked && status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
  return asked;
}

static bool event_elapsed(float *milliseconds, void *start, void *end, struct error *error) {
  return ACL(aclrtEventElapsedTime, milliseconds, start, end);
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

const struct device device_npu = {
    .type = "npu",
    .accelerator = &accelerator,
    .is_installed = is_installed,
    .count = count_devices,
    .describe = describe,
    ACCELERATOR_MEMORY,
    .compute = accelerator_compute_through_host,
};
