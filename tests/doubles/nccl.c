// A double of NCCL, or with DOUBLE_RCCL of RCCL. The fault "version=N" sets its version code, and
// "async_error=N" makes every communicator report that error.
#include <stdlib.h>

#include "backend/stream/nccl_api.h"
#include "fabric.h"
#include "runtime.h"

#ifdef DOUBLE_RCCL
#define VENDOR "HIP"
#define VERSION 22005
#else
#define VENDOR "CUDA"
#define VERSION 22809
#endif

#define X(result, name, parameters, optional) result name parameters;
NCCL_FUNCTIONS(X)
#undef X

enum { INVALID_USAGE = 5, REMOTE_ERROR = 6 };

struct ncclComm {
  struct fabric fabric;
  atomic_int callers; // threads that are inside a call on it
  atomic_bool in_progress;
  bool finalised, freed;
  struct ncclComm *older; // no communicator is really freed, so that a later use is caught
};

static _Atomic(struct ncclComm *) newest;
static const char *last_error = "";

static _Thread_local struct {
  int depth;
  ncclComm_t communicator;
  CUstream stream;
  struct fabric_move moves[32];
  size_t count;
} group;

static void enter(ncclComm_t communicator, const char *call) {
  RULE(communicator && !communicator->freed, "%s on a communicator that has been freed", call);
  RULE(!communicator->in_progress, "%s while an earlier call is in progress", call);
  atomic_fetch_add(&communicator->callers, 1);
}

static ncclResult_t leave(ncclComm_t communicator, int injected) {
  const char *blocking = getenv("NCCL_COMM_BLOCKING");
  communicator->in_progress = injected < 0 && group.depth == 0 && blocking && *blocking == '0';
  atomic_fetch_sub(&communicator->callers, 1);
  return injected >= 0               ? (ncclResult_t)injected
         : communicator->in_progress ? ncclInProgress
                                     : ncclSuccess;
}

ncclResult_t ncclGetVersion(int *code) {
  *code = double_fault("version") > 0 ? double_fault("version") : VERSION;
  return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
  return result == INVALID_USAGE  ? "invalid usage"
         : result == REMOTE_ERROR ? "remote process exited"
                                  : "an error of the double";
}

const char *ncclGetLastError(ncclComm_t communicator) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  MAY_FAIL();
  RULE(!getenv("NCCL_COMM_ID"), "NCCL_COMM_ID would give every communicator the same id");
  struct fabric_id made = fabric_new_id();
  memcpy(memset(id, 0, sizeof *id), &made, sizeof made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
  MAY_FAIL();
  RULE(strcmp(runtime_vendor(), VENDOR) == 0, "the library for " VENDOR " on %s", runtime_vendor());
  struct fabric_id where;
  memcpy(&where, &id, sizeof where);
  ncclComm_t communicator = memory_zeroed(1, sizeof *communicator);
  communicator->older = atomic_exchange(&newest, communicator);
  if (!fabric_join(&communicator->fabric, where, size, rank, getenv("NCCL_HOSTID"))) {
    last_error = "Duplicate GPU detected";
    return INVALID_USAGE;
  }
  enter(*made = communicator, __func__);
  return leave(communicator, -1);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *state) {
  RULE(!communicator->freed, "%s on a communicator that has been freed", __func__);
  int injected = double_fault("async_error");
  *state = injected > 0                     ? (ncclResult_t)injected
           : communicator->fabric.peer_died ? REMOTE_ERROR
                                            : ncclSuccess;
  communicator->in_progress = false;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  enter(communicator, __func__);
  RULE(!communicator->finalised, "a second ncclCommFinalize");
  RULE(!communicator->fabric.peer_died, "a communicator with an error must be aborted");
  communicator->finalised = true;
  return leave(communicator, double_fault(__func__));
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  enter(communicator, __func__);
  RULE(communicator->finalised, "ncclCommDestroy without ncclCommFinalize can hang");
  fabric_leave(&communicator->fabric);
  communicator->freed = true;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  MAY_FAIL();
  RULE(!communicator->freed && communicator->callers == 0, "abort while it is in use, or freed");
  communicator->fabric.aborted = true;
  fabric_leave(&communicator->fabric);
  communicator->freed = true;
  return ncclSuccess;
}

static enum dtype dtype_of(ncclDataType_t type) {
  static const enum dtype dtypes[] = {DTYPE_I8,  DTYPE_U8,  DTYPE_I32, DTYPE_U32, DTYPE_I64,
                                      DTYPE_U64, DTYPE_F16, DTYPE_F32, DTYPE_F64, DTYPE_BF16};
  RULE(type < LENGTH(dtypes), "no such dtype");
  return dtypes[type];
}

static ncclResult_t collective(const char *call, struct operation operation, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t communicator, CUstream stream) {
  static const enum op ops[] = {OP_SUM, OP_PROD, OP_MAX, OP_MIN, OP_AVG};
  enter(communicator, call);
  RULE(!communicator->finalised && op < LENGTH(ops), "%s after Finalize, or with no such op", call);
  operation.dtype = dtype_of(type);
  operation.op = ops[op];
  int injected = double_fault(call);
  if (injected < 0) {
    fabric_enqueue(&communicator->fabric, operation, stream);
  }
  return leave(communicator, injected);
}

#define COLLECTIVE(pattern, op, root_rank)                                                         \
  collective(__func__, (struct operation){pattern, input, output, count, .root = (root_rank)},     \
             type, op, communicator, stream)
#define DATA const void *input, void *output, size_t count, ncclDataType_t type
#define WHERE ncclComm_t communicator, CUstream stream

ncclResult_t ncclAllReduce(DATA, ncclRedOp_t op, WHERE) {
  return COLLECTIVE(PATTERN_ALL_REDUCE, op, 0);
}

ncclResult_t ncclReduce(DATA, ncclRedOp_t op, int root, WHERE) {
  return COLLECTIVE(PATTERN_REDUCE, op, root);
}

ncclResult_t ncclReduceScatter(DATA, ncclRedOp_t op, WHERE) {
  return COLLECTIVE(PATTERN_REDUCE_SCATTER, op, 0);
}

ncclResult_t ncclBroadcast(DATA, int root, WHERE) {
  return COLLECTIVE(PATTERN_BROADCAST, ncclSum, root);
}

ncclResult_t ncclAllGather(DATA, WHERE) { return COLLECTIVE(PATTERN_ALL_GATHER, ncclSum, 0); }

ncclResult_t ncclGroupStart(void) {
  MAY_FAIL();
  group.depth++;
  return ncclSuccess;
}

static ncclResult_t end_group(void) {
  size_t count = group.count;
  if (--group.depth > 0 || count == 0) {
    return ncclSuccess;
  }
  group.count = 0;
  enter(group.communicator, "ncclGroupEnd");
  fabric_enqueue_moves(&group.communicator->fabric, group.moves, count, group.stream);
  return leave(group.communicator, -1);
}

ncclResult_t ncclGroupEnd(void) {
  MAY_FAIL();
  RULE(group.depth > 0, "ncclGroupEnd outside a group");
  return end_group();
}

static ncclResult_t add_move(struct fabric_move move, WHERE) {
  RULE(group.count < LENGTH(group.moves), "too many operations in one group");
  RULE(group.count == 0 || group.communicator == communicator, "a group mixes communicators");
  group.moves[group.count++] = move;
  group.communicator = communicator;
  group.stream = stream;
  group.depth++;
  return end_group();
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer, WHERE) {
  MAY_FAIL();
  size_t bytes = count * dtype_size(dtype_of(type));
  return add_move((struct fabric_move){(char *)data, bytes, peer, false}, communicator, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, WHERE) {
  MAY_FAIL();
  size_t bytes = count * dtype_size(dtype_of(type));
  return add_move((struct fabric_move){data, bytes, peer, true}, communicator, stream);
}
