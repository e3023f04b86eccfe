// The part of NCCL's API that we use, so that building needs no toolkit.
// tests/toolkit/declarations.c checks these declarations against the real nccl.h.
#pragma once

#include "device/cuda/api.h"

// clang-format off
#define NCCL_CONSTANTS(X) \
  X(ncclSuccess, 0) X(ncclSystemError, 2) X(ncclRemoteError, 6) X(ncclInProgress, 7) \
  X(ncclInt8, 0) X(ncclUint8, 1) X(ncclInt32, 2) X(ncclUint32, 3) X(ncclInt64, 4) X(ncclUint64, 5) \
  X(ncclFloat16, 6) X(ncclFloat32, 7) X(ncclFloat64, 8) X(ncclBfloat16, 9) \
  X(ncclSum, 0) X(ncclProd, 1) X(ncclMax, 2) X(ncclMin, 3) X(ncclAvg, 4)
// clang-format on

// ncclConfig_t as NCCL 2.14 had it. Later versions take their defaults for the fields that it
// lacks.
struct nccl_config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

#ifndef NCCL_VERSION_CODE
typedef struct nccl_config ncclConfig_t;
#define X(name, value) name = (value),
enum { NCCL_CONSTANTS(X) };
#undef X
typedef unsigned ncclResult_t, ncclDataType_t, ncclRedOp_t;
typedef struct ncclComm *ncclComm_t;
typedef struct {
  char internal[128];
} ncclUniqueId;
#endif

// X(result, name, parameters, optional). A library that lacks an optional function is accepted.
// clang-format off
#define NCCL_FUNCTIONS(X) \
  X(ncclResult_t, ncclGetVersion, (int *), 0) \
  X(const char *, ncclGetErrorString, (ncclResult_t), 0) \
  X(const char *, ncclGetLastError, (ncclComm_t), 1) \
  X(ncclResult_t, ncclGetUniqueId, (ncclUniqueId *), 0) \
  X(ncclResult_t, ncclCommInitRank, (ncclComm_t *, int, ncclUniqueId, int), 0) \
  X(ncclResult_t, ncclCommInitRankConfig, (ncclComm_t *, int, ncclUniqueId, int, ncclConfig_t *), 1) \
  X(ncclResult_t, ncclCommRevoke, (ncclComm_t, int), 1) \
  X(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t, ncclResult_t *), 0) \
  X(ncclResult_t, ncclCommFinalize, (ncclComm_t), 1) \
  X(ncclResult_t, ncclCommDestroy, (ncclComm_t), 0) \
  X(ncclResult_t, ncclCommAbort, (ncclComm_t), 0) \
  X(ncclResult_t, ncclGroupStart, (void), 0) \
  X(ncclResult_t, ncclGroupEnd, (void), 0) \
  X(ncclResult_t, ncclSend, (const void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream), 0) \
  X(ncclResult_t, ncclRecv, (void *, size_t, ncclDataType_t, int, ncclComm_t, CUstream), 0) \
  X(ncclResult_t, ncclAllReduce, (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, \
                                  ncclComm_t, CUstream), 0) \
  X(ncclResult_t, ncclReduce, (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, int, \
                               ncclComm_t, CUstream), 0) \
  X(ncclResult_t, ncclReduceScatter, (const void *, void *, size_t, ncclDataType_t, ncclRedOp_t, \
                                      ncclComm_t, CUstream), 0) \
  X(ncclResult_t, ncclBroadcast, (const void *, void *, size_t, ncclDataType_t, int, ncclComm_t, \
                                  CUstream), 0) \
  X(ncclResult_t, ncclAllGather, (const void *, void *, size_t, ncclDataType_t, ncclComm_t, \
                                  CUstream), 0)
// clang-format on
