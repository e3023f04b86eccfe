// A double of AscendCL.
#include <stdlib.h>

#include "device/ascend/api.h"
#include "runtime.h"

#define X(result, name, parameters, optional) result name parameters;
ACL_FUNCTIONS(X)
#undef X

enum { INVALID_PARAMETER = 100000, EVENT_NOT_COMPLETE = 507048 };

const char *aclGetRecentErrMsg(void) { return "an error of the double"; }
const char *aclrtGetSocName(void) { return "Ascend double"; }

// The ids in ASCEND_RT_VISIBLE_DEVICES must ascend, or no device is visible. The list ends at the
// first entry that is not an id. An empty value counts as unset.
aclError aclInit(const char *configuration) {
  MAY_FAIL();
  if (!runtime_init("ACL")) {
    return ACL_ERROR_REPEAT_INITIALIZE;
  }
  const char *given = getenv("ASCEND_RT_VISIBLE_DEVICES");
  char list[256];
  text_format(list, sizeof list, "%.*s", given ? (int)strspn(given, "0123456789,") : 0,
              given ? given : "");
  runtime_filter(given && *given ? list : NULL);
  for (int i = 1; i < runtime_visible.count; i++) {
    if (runtime_visible.physical[i - 1] >= runtime_visible.physical[i]) {
      runtime_visible.count = 0;
    }
  }
  return ACL_SUCCESS;
}

aclError aclrtGetDeviceCount(uint32_t *count) {
  STARTED();
  *count = (uint32_t)runtime_visible.count;
  return *count > 0 ? ACL_SUCCESS : ACL_ERROR_RT_INVALID_DEVICEID;
}

aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t *value) {
  STARTED();
  *value = attribute == 301 ? (int64_t)DOUBLE_DEVICE_BYTES : -1;
  return ACL_SUCCESS;
}

aclError aclrtDeviceGetUuid(int32_t device, aclrtUuid *uuid) {
  STARTED();
  memset(uuid, runtime_visible.physical[device] + 16, sizeof *uuid);
  return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t device) {
  STARTED();
  if (device < 0 || device >= runtime_visible.count) {
    return ACL_ERROR_RT_INVALID_DEVICEID;
  }
  double_set_current_device(runtime_visible.physical[device]);
  return ACL_SUCCESS;
}

aclError aclrtMalloc(void **data, size_t bytes, aclrtMemMallocPolicy policy) {
  IN_CONTEXT();
  RULE(bytes > 0, "aclrtMalloc of nothing");
  return (*data = double_allocate(bytes)) ? ACL_SUCCESS : ACL_ERROR_RT_MEMORY_ALLOCATION;
}

aclError aclrtFree(void *data) {
  IN_CONTEXT();
  double_free(data);
  return ACL_SUCCESS;
}

aclError aclrtGetMemInfo(aclrtMemAttr kind, size_t *left, size_t *total) {
  IN_CONTEXT();
  *left = double_bytes_free();
  *total = DOUBLE_DEVICE_BYTES;
  return ACL_SUCCESS;
}

aclError aclrtMallocHost(void **memory, size_t bytes) {
  IN_CONTEXT();
  return (*memory = runtime_pin(bytes)) ? ACL_SUCCESS : ACL_ERROR_RT_MEMORY_ALLOCATION;
}

// This copy does not wait for any stream.
aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t bytes, aclrtMemcpyKind kind) {
  IN_CONTEXT();
  if (bytes > room) {
    return INVALID_PARAMETER;
  }
  runtime_copy(to, from, bytes, kind, NULL);
  return ACL_SUCCESS;
}

aclError aclrtCreateStream(void **stream) {
  IN_CONTEXT();
  *stream = double_new_stream();
  return ACL_SUCCESS;
}

aclError aclrtStreamQuery(void *stream, aclrtStreamStatus *status) {
  IN_CONTEXT();
  *status = !runtime_is_idle(stream);
  return ACL_SUCCESS;
}

aclError aclrtStreamWaitEvent(void *stream, void *event) {
  IN_CONTEXT();
  runtime_stream_wait_event(stream, event);
  return ACL_SUCCESS;
}

aclError aclrtCreateEventExWithFlag(void **event, uint32_t flags) {
  IN_CONTEXT();
  *event = runtime_new_event(flags & ACL_EVENT_TIME_LINE);
  return ACL_SUCCESS;
}

aclError aclrtRecordEvent(void *event, void *stream) {
  IN_CONTEXT();
  runtime_record(event, stream);
  return ACL_SUCCESS;
}

aclError aclrtQueryEventStatus(void *event, aclrtEventRecordedStatus *status) {
  IN_CONTEXT();
  *status = runtime_has_happened(event);
  return ACL_SUCCESS;
}

aclError aclrtEventElapsedTime(float *milliseconds, void *start, void *end) {
  IN_CONTEXT();
  return runtime_event_elapsed(milliseconds, start, end) ? ACL_SUCCESS : EVENT_NOT_COMPLETE;
}
