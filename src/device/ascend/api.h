// The part of AscendCL that we use, so that building needs no CANN, Huawei's toolkit.
// tests/toolkit/ascend.cc checks these declarations against the real headers.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Where CANN is installed.
#define ACL_PLACES "ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"

// clang-format off
#define ACL_CONSTANTS(X) \
  X(ACL_SUCCESS, 0) X(ACL_ERROR_REPEAT_INITIALIZE, 100002) X(ACL_ERROR_RT_INVALID_DEVICEID, 107001) \
  X(ACL_ERROR_RT_MEMORY_ALLOCATION, 207001) X(ACL_ERROR_RT_NO_DEVICE, 207004) \
  X(ACL_MEMCPY_HOST_TO_DEVICE, 1) X(ACL_MEMCPY_DEVICE_TO_HOST, 2) X(ACL_MEMCPY_DEVICE_TO_DEVICE, 3) \
  X(ACL_MEM_MALLOC_HUGE_FIRST, 0) X(ACL_HBM_MEM, 1) X(ACL_STREAM_STATUS_COMPLETE, 0) \
  X(ACL_EVENT_SYNC, 1) X(ACL_EVENT_TIME_LINE, 8) X(ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE, 301) \
  X(ACL_EVENT_RECORDED_STATUS_COMPLETE, 1)
// clang-format on

#ifndef ACL_FUNC_VISIBILITY
#define X(name, value) name = (value),
enum { ACL_CONSTANTS(X) };
#undef X
typedef int aclError;
typedef unsigned aclrtMemcpyKind, aclrtMemMallocPolicy, aclrtMemAttr, aclrtStreamStatus,
    aclrtDevAttr, aclrtEventRecordedStatus;
typedef struct {
  char bytes[16];
} aclrtUuid;
#endif

// X(result, name, parameters, optional). A library that lacks an optional function is accepted.
// clang-format off
#define ACL_FUNCTIONS(X) \
  X(const char *, aclGetRecentErrMsg, (void), 0) \
  X(const char *, aclrtGetSocName, (void), 0) \
  X(aclError, aclInit, (const char *), 0) \
  X(aclError, aclrtGetDeviceCount, (uint32_t *), 0) \
  X(aclError, aclrtGetDeviceInfo, (uint32_t, aclrtDevAttr, int64_t *), 1) \
  X(aclError, aclrtDeviceGetUuid, (int32_t, aclrtUuid *), 1) \
  X(aclError, aclrtSetDevice, (int32_t), 0) \
  X(aclError, aclrtMalloc, (void **, size_t, aclrtMemMallocPolicy), 0) \
  X(aclError, aclrtFree, (void *), 0) \
  X(aclError, aclrtGetMemInfo, (aclrtMemAttr, size_t *, size_t *), 0) \
  X(aclError, aclrtMallocHost, (void **, size_t), 0) \
  X(aclError, aclrtMemcpy, (void *, size_t, const void *, size_t, aclrtMemcpyKind), 0) \
  X(aclError, aclrtCreateStream, (void **), 0) \
  X(aclError, aclrtStreamQuery, (void *, aclrtStreamStatus *), 0) \
  X(aclError, aclrtStreamWaitEvent, (void *, void *), 0) \
  X(aclError, aclrtCreateEventExWithFlag, (void **, uint32_t), 0) \
  X(aclError, aclrtRecordEvent, (void *, void *), 0) \
  X(aclError, aclrtQueryEventStatus, (void *, aclrtEventRecordedStatus *), 0) \
  X(aclError, aclrtEventElapsedTime, (float *, void *, void *), 0)
// clang-format on
