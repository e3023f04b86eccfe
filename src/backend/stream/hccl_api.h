// The part of HCCL that we use, so that building needs no CANN, Huawei's toolkit.
// tests/toolkit/ascend.cc checks these declarations against the real headers.
#pragma once

#include "device/ascend/api.h"

// clang-format off
#define HCCL_CONSTANTS(X) \
  X(HCCL_SUCCESS, 0) X(HCCL_ROOT_INFO_BYTES, 4108) X(HCCL_SEND, 0) X(HCCL_RECV, 1) \
  X(HCCL_DATA_TYPE_INT8, 0) X(HCCL_DATA_TYPE_INT32, 2) X(HCCL_DATA_TYPE_FP16, 3) \
  X(HCCL_DATA_TYPE_FP32, 4) X(HCCL_DATA_TYPE_INT64, 5) X(HCCL_DATA_TYPE_BFP16, 11) \
  X(HCCL_REDUCE_SUM, 0) X(HCCL_REDUCE_PROD, 1) X(HCCL_REDUCE_MAX, 2) X(HCCL_REDUCE_MIN, 3)
// clang-format on

struct hccl_item {
  unsigned sendRecvType;
  void *buf;
  uint64_t count;
  unsigned dataType;
  uint32_t remoteRank;
};

#ifndef HCCL_TYPES_H_
#define X(name, value) name = (value),
enum { HCCL_CONSTANTS(X) };
#undef X
typedef unsigned HcclResult, HcclDataType, HcclReduceOp;
typedef struct hccl_item HcclSendRecvItem;
typedef struct {
  char internal[HCCL_ROOT_INFO_BYTES];
} HcclRootInfo;
#endif

// X(result, name, parameters, optional). A library that lacks an optional function is accepted.
// clang-format off
#define HCCL_DATA void *, void *, uint64_t, HcclDataType
#define HCCL_FUNCTIONS(X) \
  X(const char *, HcclGetErrorString, (HcclResult), 1) \
  X(HcclResult, HcclGetRootInfo, (HcclRootInfo *), 0) \
  X(HcclResult, HcclCommInitRootInfo, (uint32_t, const HcclRootInfo *, uint32_t, void **), 0) \
  X(HcclResult, HcclGetCommAsyncError, (void *, HcclResult *), 1) \
  X(HcclResult, HcclCommDestroy, (void *), 0) \
  X(HcclResult, HcclAllReduce, (HCCL_DATA, HcclReduceOp, void *, void *), 0) \
  X(HcclResult, HcclReduceScatter, (HCCL_DATA, HcclReduceOp, void *, void *), 0) \
  X(HcclResult, HcclReduce, (HCCL_DATA, HcclReduceOp, uint32_t, void *, void *), 0) \
  X(HcclResult, HcclAllGather, (HCCL_DATA, void *, void *), 0) \
  X(HcclResult, HcclBroadcast, (void *, uint64_t, HcclDataType, uint32_t, void *, void *), 0) \
  X(HcclResult, HcclBatchSendRecv, (HcclSendRecvItem *, uint32_t, void *, void *), 0)
// clang-format on
