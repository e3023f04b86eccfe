// The part of oneCCL's C API that we use, declared here because its own header is C++.
// tests/toolkit/oneccl.cc checks these declarations against that header.
#pragma once

#include <stddef.h>

// clang-format off
#define CCL_CONSTANTS(X) \
  X(onecclSuccess, 0) X(ONECCL_UNIQUE_ID_BYTES, 4096) \
  X(onecclInt8, 0) X(onecclUint8, 1) X(onecclInt32, 2) X(onecclUint32, 3) X(onecclInt64, 4) \
  X(onecclUint64, 5) X(onecclFloat32, 7) X(onecclFloat64, 8) \
  X(onecclSum, 0) X(onecclProd, 1) X(onecclMax, 2) X(onecclMin, 3)
// clang-format on

#ifndef ONECCL_VERSION_CODE
#define X(name, value) name = (value),
enum { CCL_CONSTANTS(X) };
#undef X
typedef unsigned onecclResult_t, onecclDataType_t, onecclRedOp_t;
typedef struct onecclComm *onecclComm_t;
typedef struct {
  char data[ONECCL_UNIQUE_ID_BYTES];
} onecclUniqueId;
#endif

// X(result, name, parameters, optional). A library that lacks an optional function is accepted.
// clang-format off
#define CCL_DATA void *, size_t, onecclDataType_t
#define CCL_WHERE onecclComm_t, void *
#define CCL_FUNCTIONS(X) \
  X(const char *, onecclGetErrorString, (onecclResult_t), 0) \
  X(const char *, onecclGetLastError, (onecclComm_t), 0) \
  X(onecclResult_t, onecclGetVersion, (int *), 0) \
  X(onecclResult_t, onecclGetUniqueId, (onecclUniqueId *), 0) \
  X(onecclResult_t, onecclCommInitRank, (onecclComm_t *, size_t, onecclUniqueId, int), 0) \
  X(onecclResult_t, onecclAllReduce, (void *, CCL_DATA, onecclRedOp_t, CCL_WHERE), 0) \
  X(onecclResult_t, onecclReduce, (const void *, CCL_DATA, onecclRedOp_t, int, CCL_WHERE), 0) \
  X(onecclResult_t, onecclBroadcast, (const void *, CCL_DATA, int, CCL_WHERE), 0) \
  X(onecclResult_t, onecclAllGather, (const void *, CCL_DATA, CCL_WHERE), 0) \
  X(onecclResult_t, onecclSend, (const CCL_DATA, int, CCL_WHERE), 0) \
  X(onecclResult_t, onecclRecv, (CCL_DATA, int, CCL_WHERE), 0)
// clang-format on
