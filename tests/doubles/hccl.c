// A double of HCCL, with the reductions of the A2 chips, and with no abort. The fault
// "async_error=N" makes every communicator report that error.
#include <stdlib.h>

#include "backend/stream/hccl_api.h"
#include "fabric.h"
#include "runtime.h"

#define X(result, name, parameters, optional) result name parameters;
HCCL_FUNCTIONS(X)
#undef X

enum { BAD_PARAMETER = 1, NULL_POINTER = 2, UNSUPPORTED = 5, REMOTE_ERROR = 21 };

struct communicator {
  struct fabric fabric;
  bool freed;
  struct communicator *older; // no communicator is really freed, so that a later use is caught
};

static _Atomic(struct communicator *) newest;

static struct fabric *fabric_of(void *communicator) {
  struct communicator *self = communicator;
  RULE(self && !self->freed, "a call on a communicator that has been destroyed");
  return &self->fabric;
}

const char *HcclGetErrorString(HcclResult result) { return "an error of the double"; }

// The id is put at the end of the root info, so that a caller must send all of it.
HcclResult HcclGetRootInfo(HcclRootInfo *root) {
  IN_CONTEXT();
  struct fabric_id id = fabric_new_id();
  memcpy(root->internal + sizeof *root - sizeof id, &id, sizeof id);
  return HCCL_SUCCESS;
}

HcclResult HcclCommInitRootInfo(uint32_t size, const HcclRootInfo *root, uint32_t rank,
                                void **made) {
  IN_CONTEXT();
  RULE(strcmp(runtime_vendor(), "ACL") == 0, "HCCL on a device of %s", runtime_vendor());
  struct fabric_id id;
  memcpy(&id, root->internal + sizeof *root - sizeof id, sizeof id);
  struct communicator *self = *made = memory_zeroed(1, sizeof *self);
  self->older = atomic_exchange(&newest, self);
  fabric_join(&self->fabric, id, (int)size, (int)rank, NULL);
  for (unsigned polls = 0; !fabric_has_joined(&self->fabric);) {
    double_pause(&polls);
  }
  return fabric_has_duplicates(&self->fabric) ? BAD_PARAMETER : HCCL_SUCCESS;
}

HcclResult HcclGetCommAsyncError(void *communicator, HcclResult *state) {
  int injected = double_fault("async_error");
  *state = injected > 0                         ? (HcclResult)injected
           : fabric_of(communicator)->peer_died ? REMOTE_ERROR
                                                : HCCL_SUCCESS;
  return HCCL_SUCCESS;
}

HcclResult HcclCommDestroy(void *communicator) {
  MAY_FAIL();
  fabric_leave(fabric_of(communicator));
  ((struct communicator *)communicator)->freed = true;
  return HCCL_SUCCESS;
}

// Returns DTYPE_COUNT for a type that HCCL cannot reduce.
static enum dtype dtype_of(HcclDataType type) {
  static const enum dtype dtypes[] = {DTYPE_I8,    DTYPE_COUNT, DTYPE_I32,   DTYPE_F16,
                                      DTYPE_F32,   DTYPE_I64,   DTYPE_COUNT, DTYPE_COUNT,
                                      DTYPE_COUNT, DTYPE_COUNT, DTYPE_COUNT, DTYPE_BF16};
  return type < LENGTH(dtypes) ? dtypes[type] : DTYPE_COUNT;
}

static HcclResult collective(struct operation operation, HcclDataType type, HcclReduceOp op,
                             void *communicator, void *stream) {
  static const enum op ops[] = {OP_SUM, OP_PROD, OP_MAX, OP_MIN};
  operation.dtype = dtype_of(type);
  if (!operation.input || !operation.output) {
    return NULL_POINTER;
  }
  if (op >= LENGTH(ops) || operation.dtype == DTYPE_COUNT ||
      (operation.dtype == DTYPE_BF16 && ops[op] == OP_PROD)) {
    return UNSUPPORTED;
  }
  operation.op = ops[op];
  fabric_enqueue(fabric_of(communicator), operation, stream);
  return HCCL_SUCCESS;
}

#define COLLECTIVE(pattern, op, root_rank)                                                         \
  collective((struct operation){pattern, input, output, count, .root = (int)(root_rank)}, type,    \
             op, communicator, stream)
#define DATA void *input, void *output, uint64_t count, HcclDataType type
#define WHERE void *communicator, void *stream

HcclResult HcclAllReduce(DATA, HcclReduceOp op, WHERE) {
  IN_CONTEXT();
  return COLLECTIVE(PATTERN_ALL_REDUCE, op, 0);
}

HcclResult HcclReduceScatter(DATA, HcclReduceOp op, WHERE) {
  IN_CONTEXT();
  return COLLECTIVE(PATTERN_REDUCE_SCATTER, op, 0);
}

HcclResult HcclReduce(DATA, HcclReduceOp op, uint32_t root, WHERE) {
  IN_CONTEXT();
  return COLLECTIVE(PATTERN_REDUCE, op, root);
}

HcclResult HcclAllGather(DATA, WHERE) {
  IN_CONTEXT();
  return COLLECTIVE(PATTERN_ALL_GATHER, 0, 0);
}

HcclResult HcclBroadcast(void *output, uint64_t count, HcclDataType type, uint32_t root, WHERE) {
  IN_CONTEXT();
  const void *input = output;
  return COLLECTIVE(PATTERN_BROADCAST, 0, root);
}

HcclResult HcclBatchSendRecv(HcclSendRecvItem *items, uint32_t count, WHERE) {
  IN_CONTEXT();
  struct fabric *fabric = fabric_of(communicator);
  struct fabric_move moves[32];
  RULE(count > 0 && count <= LENGTH(moves), "a batch of %u items", count);
  for (uint32_t i = 0; i < count; i++) {
    RULE((int)items[i].remoteRank != fabric->member, "a send to oneself");
    moves[i] =
        (struct fabric_move){items[i].buf, items[i].count * dtype_size(dtype_of(items[i].dataType)),
                             (int)items[i].remoteRank, items[i].sendRecvType == 1};
  }
  fabric_enqueue_moves(fabric, moves, count, stream);
  return HCCL_SUCCESS;
}
