// A double of NCCL, or with DOUBLE_RCCL of RCCL. The fault "version=N" sets its version code, and
// "async_error=N" makes every communicator report that error. "slow_destroy=N" takes N ms to
// destroy one.
//
// As in NCCL, the first use of each algorithm and each peer waits on the host until the others do
// the same, or until an abort. The fault "first_use" is looked up then. A non-blocking communicator
// makes that wait, and its launch, while it is being polled.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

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

enum { CUDA_ERROR = 1, INTERNAL_ERROR = 3, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { FIRST_SEND = FABRIC_CONNECTION_LIMIT - 64, FIRST_RECEIVE = FIRST_SEND + 32 };
#define LEAST_FREE_BYTES (16 * MIB)

// A call that waits for its connections.
struct task {
  enum { TASK_NONE, TASK_INIT, TASK_COLLECTIVE, TASK_MOVES } kind;
  struct operation operation;
  struct fabric_move moves[32];
  size_t count;
  CUstream stream;
};

struct ncclComm {
  struct fabric fabric;
  atomic_int callers; // threads that are inside a call on it
  bool is_blocking, in_progress;
  struct task task;
  bool has_used[FABRIC_CONNECTION_LIMIT];
  bool finalised, freed;
  struct ncclComm *older; // no communicator is really freed, so that a later use is caught
};

static _Atomic(struct ncclComm *) newest;
static const char *last_error = "";
static atomic_int destroying;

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

static void enter_to_launch(ncclComm_t communicator, const char *call) {
  RULE(destroying == 0, "%s while another communicator is being destroyed", call);
  enter(communicator, call);
}

static bool is_connected(ncclComm_t communicator, int own, int peer, int theirs) {
  if (!communicator->has_used[own]) {
    communicator->has_used[own] = true;
    (void)double_fault("first_use");
  }
  return fabric_connect(&communicator->fabric, own, peer, theirs);
}

// The algorithm depends on the pattern, the size, the op and the dtype.
static int algorithm_of(const struct operation *operation) {
  size_t bytes = operation->count * dtype_size(operation->dtype);
  int by_size = (bytes > 3 * KIB) + (bytes > 96 * KIB);
  return (((int)operation->pattern * 3 + by_size) * OP_COUNT + (int)operation->op) * 2 +
         (dtype_size(operation->dtype) == 1);
}

// Returns ncclInProgress while the task lacks a connection.
static ncclResult_t advance(ncclComm_t communicator) {
  struct task *task = &communicator->task;
  struct fabric *fabric = &communicator->fabric;
  bool is_ready = task->kind != TASK_INIT || fabric_has_joined(fabric);
  if (task->kind == TASK_COLLECTIVE && task->operation.count > 0) {
    is_ready = is_connected(communicator, algorithm_of(&task->operation), -1,
                            algorithm_of(&task->operation));
  }
  for (size_t i = 0; task->kind == TASK_MOVES && i < task->count; i++) {
    const struct fabric_move *move = &task->moves[i];
    is_ready &=
        move->peer == fabric->member ||
        is_connected(communicator, (move->receives ? FIRST_RECEIVE : FIRST_SEND) + move->peer,
                     move->peer, (move->receives ? FIRST_SEND : FIRST_RECEIVE) + fabric->member);
  }
  if (fabric->aborted || !is_ready) {
    return fabric->aborted ? INTERNAL_ERROR : ncclInProgress;
  }
  bool is_refused = task->kind == TASK_INIT && fabric_has_duplicates(fabric);
  if (task->kind == TASK_COLLECTIVE) {
    fabric_enqueue(fabric, task->operation, task->stream);
  } else if (task->kind == TASK_MOVES) {
    fabric_enqueue_moves(fabric, task->moves, task->count, task->stream);
  } else if (is_refused) {
    last_error = "Duplicate GPU detected";
  }
  task->kind = TASK_NONE;
  return is_refused ? INVALID_USAGE : ncclSuccess;
}

static ncclResult_t leave(ncclComm_t communicator, int injected) {
  ncclResult_t result = injected >= 0 ? (ncclResult_t)injected : ncclInProgress;
  for (unsigned polls = 0; result == ncclInProgress && communicator->is_blocking &&
                           (result = advance(communicator)) == ncclInProgress;) {
    double_pause(&polls);
  }
  communicator->in_progress = result == ncclInProgress;
  atomic_fetch_sub(&communicator->callers, 1);
  return result;
}

static int version(void) { return double_fault("version") > 0 ? double_fault("version") : VERSION; }

ncclResult_t ncclGetVersion(int *code) {
  *code = version();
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

// The fault "sockets=1" stands for a library that has found no InfiniBand.
static void log_network(void) {
  const char *level = getenv("NCCL_DEBUG");
  const char *path = getenv("NCCL_DEBUG_FILE");
  FILE *log = level && strcmp(level, "INFO") == 0 && path ? fopen(path, "we") : NULL;
  if (log) {
    (void)fprintf(log, "host:1:1 [0] NCCL INFO Using network %s\n",
                  double_fault("sockets") > 0 ? "Socket" : "IB");
    (void)fclose(log);
  }
}

// The fault "ncclCommInitRank" applies to both ways to make a communicator.
static ncclResult_t init(ncclComm_t *made, int size, ncclUniqueId id, int rank, bool is_blocking) {
  int injected = double_fault("ncclCommInitRank");
  if (injected >= 0 || double_bytes_free() < LEAST_FREE_BYTES) {
    return injected >= 0 ? (ncclResult_t)injected : CUDA_ERROR;
  }
  RULE(strcmp(runtime_vendor(), VENDOR) == 0, "the library for " VENDOR " on %s", runtime_vendor());
  log_network();
  struct fabric_id where;
  memcpy(&where, &id, sizeof where);
  const char *blocking = getenv("NCCL_COMM_BLOCKING");
  const char *is_ordered = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  ncclComm_t communicator = *made = memory_zeroed(1, sizeof *communicator);
  communicator->older = atomic_exchange(&newest, communicator);
  communicator->is_blocking = blocking ? *blocking != '0' : is_blocking;
  enter_to_launch(communicator, "ncclCommInitRank");
  fabric_join(&communicator->fabric, where, size, rank, getenv("NCCL_HOSTID"));
  communicator->fabric.overlaps = version() >= 22600 && is_ordered && *is_ordered == '1';
  communicator->task.kind = TASK_INIT;
  return leave(communicator, -1);
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
  return init(made, size, id, rank, true);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  RULE(version() >= 21400 && config->magic == 0xcafebeef && config->version >= 21400,
       "a configuration that this version would not read");
  return init(made, size, id, rank, config->blocking != 0);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *state) {
  RULE(!communicator->freed, "%s on a communicator that has been freed", __func__);
  int injected = double_fault("async_error");
  *state = injected > 0                     ? (ncclResult_t)injected
           : communicator->fabric.peer_died ? REMOTE_ERROR
           : communicator->in_progress      ? advance(communicator)
                                            : ncclSuccess;
  communicator->in_progress = *state == ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t communicator, int flags) {
  RULE(version() >= 22807 && !communicator->freed, "%s is too new, or comes too late", __func__);
  communicator->fabric.aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t communicator) {
  enter(communicator, __func__);
  RULE(!communicator->finalised, "a second ncclCommFinalize");
  RULE(!communicator->fabric.peer_died, "a communicator with an error must be aborted");
  RULE(!communicator->fabric.aborted, "ncclCommFinalize after ncclCommRevoke");
  communicator->finalised = true;
  return leave(communicator, double_fault(__func__));
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  enter(communicator, __func__);
  RULE(communicator->finalised, "ncclCommDestroy without ncclCommFinalize can hang");
  fabric_leave(&communicator->fabric);
  if (double_fault("slow_destroy") > 0) {
    destroying++;
    usleep((useconds_t)double_fault("slow_destroy") * 1000);
    destroying--;
  }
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
  enter_to_launch(communicator, call);
  RULE(!communicator->finalised && op < LENGTH(ops), "%s after Finalize, or with no such op", call);
  operation.dtype = dtype_of(type);
  operation.op = ops[op];
  int injected = double_fault(call);
  if (injected < 0) {
    communicator->task = (struct task){TASK_COLLECTIVE, operation, .stream = stream};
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
  enter_to_launch(group.communicator, "ncclGroupEnd");
  struct task *task = &group.communicator->task;
  *task = (struct task){TASK_MOVES, .count = count, .stream = group.stream};
  memcpy(task->moves, group.moves, sizeof task->moves);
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
