// The part of the HIP runtime that we use, so that building needs no ROCm. tests/toolkit/hip.c
// checks these declarations against the real header.
#pragma once

#include <stddef.h>

// Where ROCm's libraries are: in its own folder, or in the wheels of ROCm or of PyTorch.
#define HIP_PLACES "ROCM_PATH", "/opt/rocm", LIBRARY_ENVIRONMENTS, LIBRARY_USER_DIRECTORIES
#define HIP_FOLDERS                                                                                \
  "lib", "lib/python3*/*-packages/_rocm_sdk_*/lib", "lib/python3*/*-packages/torch/lib"

// clang-format off
#define HIP_CONSTANTS(X) \
  X(hipSuccess, 0) X(hipErrorOutOfMemory, 2) X(hipErrorNoDevice, 100) X(hipErrorInvalidDevice, 101) \
  X(hipErrorNotReady, 600) X(hipStreamNonBlocking, 1) X(hipEventDisableTiming, 2) \
  X(hipMemcpyHostToDevice, 1) X(hipMemcpyDeviceToHost, 2) X(hipMemcpyDeviceToDevice, 3)
// clang-format on

#ifndef HIP_VERSION
#define X(name, value) name = (value),
enum { HIP_CONSTANTS(X) };
#undef X
typedef unsigned hipError_t, hipMemcpyKind;
typedef struct ihipStream_t *hipStream_t;
typedef struct ihipEvent_t *hipEvent_t;
typedef struct {
  char bytes[16];
} hipUUID;
#endif

// X(result, name, parameters, optional). A library that lacks an optional function is accepted.
// clang-format off
#define HIP_FUNCTIONS(X) \
  X(const char *, hipGetErrorString, (hipError_t), 0) \
  X(hipError_t, hipInit, (unsigned), 0) \
  X(hipError_t, hipGetDeviceCount, (int *), 0) \
  X(hipError_t, hipDeviceGetName, (char *, int, int), 0) \
  X(hipError_t, hipDeviceGetPCIBusId, (char *, int, int), 0) \
  X(hipError_t, hipDeviceTotalMem, (size_t *, int), 0) \
  X(hipError_t, hipDeviceGetUuid, (hipUUID *, int), 1) \
  X(hipError_t, hipSetDevice, (int), 0) \
  X(hipError_t, hipMalloc, (void **, size_t), 0) \
  X(hipError_t, hipFree, (void *), 0) \
  X(hipError_t, hipMemGetInfo, (size_t *, size_t *), 0) \
  X(hipError_t, hipHostMalloc, (void **, size_t, unsigned), 0) \
  X(hipError_t, hipMemcpyAsync, (void *, const void *, size_t, hipMemcpyKind, hipStream_t), 0) \
  X(hipError_t, hipMemcpy2DAsync, (void *, size_t, const void *, size_t, size_t, size_t, \
                                   hipMemcpyKind, hipStream_t), 0) \
  X(hipError_t, hipStreamCreateWithFlags, (hipStream_t *, unsigned), 0) \
  X(hipError_t, hipStreamQuery, (hipStream_t), 0) \
  X(hipError_t, hipStreamWaitEvent, (hipStream_t, hipEvent_t, unsigned), 0) \
  X(hipError_t, hipEventCreateWithFlags, (hipEvent_t *, unsigned), 0) \
  X(hipError_t, hipEventRecord, (hipEvent_t, hipStream_t), 0) \
  X(hipError_t, hipEventQuery, (hipEvent_t), 0) \
  X(hipError_t, hipEventElapsedTime, (float *, hipEvent_t, hipEvent_t), 0)
// clang-format on
