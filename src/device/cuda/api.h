// The part of the CUDA driver API that we use, so that building needs no toolkit.
// tests/toolkit/declarations.c checks these declarations against the real cuda.h.
#pragma once

#include <stddef.h>

#define CUDA_CONSTANTS(X)                                                                          \
  X(CUDA_SUCCESS, 0)                                                                               \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                                                   \
  X(CUDA_ERROR_STUB_LIBRARY, 34)                                                                   \
  X(CUDA_ERROR_NO_DEVICE, 100)                                                                     \
  X(CUDA_ERROR_NOT_READY, 600)                                                                     \
  X(CU_STREAM_NON_BLOCKING, 1)                                                                     \
  X(CU_EVENT_DISABLE_TIMING, 2)

#ifndef CUDA_VERSION
#define X(name, value) name = (value),
enum { CUDA_CONSTANTS(X) };
#undef X
typedef unsigned CUresult;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct {
  char bytes[16];
} CUuuid;
#endif

// These are the exact exported names. The same name without its suffix may have an older ABI.
// clang-format off
#define CUDA_FUNCTIONS(X) \
  X(cuInit, (unsigned)) \
  X(cuGetErrorString, (CUresult, const char **)) \
  X(cuDeviceGetCount, (int *)) \
  X(cuDeviceGet, (CUdevice *, int)) \
  X(cuDeviceGetName, (char *, int, CUdevice)) \
  X(cuDeviceGetPCIBusId, (char *, int, CUdevice)) \
  X(cuDeviceTotalMem_v2, (size_t *, CUdevice)) \
  X(cuDeviceGetUuid_v2, (CUuuid *, CUdevice)) \
  X(cuDevicePrimaryCtxRetain, (CUcontext *, CUdevice)) \
  X(cuCtxSetCurrent, (CUcontext)) \
  X(cuMemAlloc_v2, (CUdeviceptr *, size_t)) \
  X(cuMemFree_v2, (CUdeviceptr)) \
  X(cuMemGetInfo_v2, (size_t *, size_t *)) \
  X(cuMemHostAlloc, (void **, size_t, unsigned)) \
  X(cuMemcpyHtoDAsync_v2, (CUdeviceptr, const void *, size_t, CUstream)) \
  X(cuMemcpyDtoHAsync_v2, (void *, CUdeviceptr, size_t, CUstream)) \
  X(cuMemcpyDtoDAsync_v2, (CUdeviceptr, CUdeviceptr, size_t, CUstream)) \
  X(cuStreamCreate, (CUstream *, unsigned)) \
  X(cuStreamQuery, (CUstream)) \
  X(cuStreamSynchronize, (CUstream)) \
  X(cuStreamWaitEvent, (CUstream, CUevent, unsigned)) \
  X(cuEventCreate, (CUevent *, unsigned)) \
  X(cuEventRecord, (CUevent, CUstream)) \
  X(cuEventQuery, (CUevent)) \
  X(cuEventElapsedTime, (float *, CUevent, CUevent)) \
  X(cuModuleLoadData, (CUmodule *, const void *)) \
  X(cuModuleGetFunction, (CUfunction *, CUmodule, const char *)) \
  X(cuLaunchKernel, (CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
                     unsigned, CUstream, void **, void **))
// clang-format on
