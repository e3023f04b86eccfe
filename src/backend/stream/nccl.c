// The nccl backend: NCCL and RCCL, which have the same API, as a stream adapter.
#include <stdlib.h>

#include "backend/stream/nccl_api.h"
#include "backend/stream/stream.h"
#include "base/clock.h"
#include "base/library.h"
#include "device/hip/api.h"

#define OLDEST_VERSION 21003 // 2.10.3, the first with avg and bf16
#define NON_BLOCKING_VERSION 21400
#define LAUNCH_ORDER_VERSION 22600
#define REVOKE_VERSION 22807
// A thread that has not been answered for this long is stuck in NCCL.
#define POLLING_GAP (200 * CLOCK_MILLISECOND)
#define CONFIG_MAGIC 0xcafebeef

static atomic_int version;

static struct { NCCL_FUNCTIONS(LIBRARY_POINTER) } nccl;

#define LIBRARY_TABLE nccl
static const struct library_symbol symbols[] = {NCCL_FUNCTIONS(LIBRARY_SYMBOL){0}};

// A process loads only one of these two libraries, so they share one table of symbols.
static struct library nccl_library = {
    .soname = "libnccl.so.2",
    .variable = "DISTRUN_NCCL_LIBRARY",
    .directories = (const char *const[]){LIBRARY_ENVIRONMENTS, "CUDA_HOME", "CUDA_PATH",
                                         LIBRARY_USER_DIRECTORIES, "/usr/local/cuda", NULL},
    .folders =
        (const char *const[]){"lib", "lib64", "lib/python3*/*-packages/nvidia/nccl/lib", NULL},
    .symbols = symbols};

static struct library rccl_library = {.soname = "librccl.so.1",
                                      .other_sonames = (const char *const[]){"librccl.so", NULL},
                                      .variable = "DISTRUN_RCCL_LIBRARY",
                                      .directories = (const char *const[]){HIP_PLACES, NULL},
                                      .folders = (const char *const[]){HIP_FOLDERS, NULL},
                                      .symbols = symbols};

static bool probe(struct library *library, struct backend_status *status) {
  int code = 0;
  if (!library_load(library, &status->reason)) {
    return false;
  }
  nccl.ncclGetVersion(&code);
  atomic_store(&version, code);
  int major_unit = code < 10000 ? 1000 : 10000;
  text_format(status->version, sizeof status->version, "%d.%d.%d", code / major_unit,
              code % major_unit / 100, code % 100);
  status->library = library->path;
  return code >= OLDEST_VERSION ||
         error_set(&status->reason, "%s is %s %s, but 2.10.3 or later is needed", library->path,
                   library == &nccl_library ? "NCCL" : "RCCL", status->version);
}

static bool nccl_probe(struct backend_status *status) { return probe(&nccl_library, status); }
static bool rccl_probe(struct backend_status *status) { return probe(&rccl_library, status); }

struct handle {
  ncclComm_t communicator; // NULL until NCCL has made it
  int size, member;
  atomic_bool is_blocking_and_made, is_interrupted;
  _Atomic uint64_t polled_at; // when NCCL last said that the call is in progress, or 0
  ncclResult_t result;        // of the latest call
  uint64_t old_error_digest;  // of NCCL's last error before that call
};

static const char *last_error(void) {
  const char *text = nccl.ncclGetLastError ? nccl.ncclGetLastError(NULL) : NULL;
  return text ? text : "";
}

static uint64_t digest_last_error(void) {
  uint64_t digest = 0;
  for (const char *letter = last_error(); *letter; letter++) {
    digest = digest * 31 + (unsigned char)*letter;
  }
  return digest;
}

// NCCL keeps the text of its last error for ever, so only a text that is new belongs to this one.
static bool explain(struct handle *self, ncclResult_t result, const char *call,
                    struct error *error) {
  self->result = result;
  if (result == ncclSuccess) {
    return true;
  }
  const char *detail = digest_last_error() == self->old_error_digest ? "" : last_error();
  return error_set(error, "%s failed: %s%s%s", call, nccl.ncclGetErrorString(result),
                   *detail ? ": " : "", detail);
}

// On a non-blocking communicator, any call may return while it is still in progress. This waits for
// such a call, which must complete before the next one.
static bool complete(struct handle *self, ncclResult_t result, const char *call,
                     struct error *error) {
  for (unsigned polls = 0;
       result == ncclInProgress && self->communicator && !atomic_load(&self->is_interrupted);
       polls++) {
    if (polls < 1000) {
      sched_yield();
    } else {
      nanosleep(&(struct timespec){.tv_nsec = 200 * CLOCK_MICROSECOND}, NULL);
    }
    ncclResult_t asked = nccl.ncclCommGetAsyncError(self->communicator, &result);
    result = asked == ncclSuccess ? result : asked;
    atomic_store(&self->polled_at, result == ncclInProgress ? clock_now() : 0);
  }
  return explain(self, result, call, error);
}
#define NCCL(name, ...) complete(self, nccl.name(__VA_ARGS__), #name, error)

static bool is_usable(struct error *error) {
  struct backend_status status;
  return probe(accelerator_device() == &device_rocm ? &rccl_library : &nccl_library, &status) ||
         error_set(error, "%s", status.reason.text);
}

// RCCL has the variable too, but we have not read what it makes of it.
static bool nccl_overlaps(void) {
  const char *is_ordered = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
  return accelerator_device() == &device_cuda && atomic_load(&version) >= LAUNCH_ORDER_VERSION &&
         is_ordered && strcmp(is_ordered, "1") == 0;
}

static bool nccl_new_id(char *bytes, struct error *error) {
  if (!is_usable(error)) {
    return false;
  }
  struct handle *self = &(struct handle){.old_error_digest = digest_last_error()};
  return NCCL(ncclGetUniqueId, (ncclUniqueId *)bytes);
}

static void *nccl_create(int size, int member) {
  struct handle *self = memory_zeroed(1, sizeof *self);
  self->size = size;
  self->member = member;
  return self;
}

// Only a non-blocking communicator is sure to be abortable while it connects, but it starts a
// thread for each operation. So we pay for that only in a job that goes on after a death.
static bool nccl_connect(void *handle, const char *bytes, struct error *error) {
  struct handle *self = handle;
  if (!is_usable(error)) {
    return false;
  }
  ncclUniqueId id;
  memcpy(&id, bytes, sizeof id);
  self->old_error_digest = digest_last_error();
  if (control.shared->keeps_going && nccl.ncclCommInitRankConfig &&
      atomic_load(&version) >= NON_BLOCKING_VERSION) {
    struct nccl_config config = {offsetof(struct nccl_config, blocking) + sizeof config.blocking,
                                 CONFIG_MAGIC, NON_BLOCKING_VERSION, .blocking = 0};
    return NCCL(ncclCommInitRankConfig, &self->communicator, self->size, id, self->member, &config);
  }
  ncclResult_t result = nccl.ncclCommInitRank(&self->communicator, self->size, id, self->member);
  atomic_store(&self->is_blocking_and_made, result == ncclSuccess);
  return complete(self, result, "ncclCommInitRank", error);
}

static bool nccl_enqueue(void *handle, const struct operation *operation, void *stream,
                         struct error *error) {
  static const ncclDataType_t dtypes[DTYPE_COUNT] = {
      [DTYPE_F32] = ncclFloat32,   [DTYPE_F64] = ncclFloat64, [DTYPE_F16] = ncclFloat16,
      [DTYPE_BF16] = ncclBfloat16, [DTYPE_I8] = ncclInt8,     [DTYPE_U8] = ncclUint8,
      [DTYPE_I32] = ncclInt32,     [DTYPE_U32] = ncclUint32,  [DTYPE_I64] = ncclInt64,
      [DTYPE_U64] = ncclUint64};
  static const ncclRedOp_t ops[OP_COUNT] = {[OP_SUM] = ncclSum,
                                            [OP_PROD] = ncclProd,
                                            [OP_MIN] = ncclMin,
                                            [OP_MAX] = ncclMax,
                                            [OP_AVG] = ncclAvg};
  struct handle *self = handle;
  ncclComm_t communicator = self->communicator;
  self->old_error_digest = digest_last_error();
#define DATA operation->input, operation->output, operation->count, dtypes[operation->dtype]
  switch (operation->pattern) {
  case PATTERN_ALL_REDUCE:
    return NCCL(ncclAllReduce, DATA, ops[operation->op], communicator, stream);
  case PATTERN_REDUCE:
    return NCCL(ncclReduce, DATA, ops[operation->op], operation->root, communicator, stream);
  case PATTERN_REDUCE_SCATTER:
    return NCCL(ncclReduceScatter, DATA, ops[operation->op], communicator, stream);
  case PATTERN_BROADCAST:
    return NCCL(ncclBroadcast, DATA, operation->root, communicator, stream);
  default:
    return NCCL(ncclAllGather, DATA, communicator, stream);
  }
#undef DATA
}

static bool nccl_exchange(void *handle, const char *input, char *output, const struct piece *pieces,
                          void *stream, struct error *error) {
  struct handle *self = handle;
  ncclComm_t communicator = self->communicator;
  self->old_error_digest = digest_last_error();
  if (!explain(self, nccl.ncclGroupStart(), "ncclGroupStart", error)) {
    return false;
  }
  bool ok = true;
  for (int peer = 0; ok && peer < self->size; peer++) {
    const struct piece *piece = &pieces[peer];
    ok = (piece->send_bytes == 0 || NCCL(ncclSend, input + piece->send_offset, piece->send_bytes,
                                         ncclUint8, peer, communicator, stream)) &&
         (piece->receive_bytes == 0 ||
          NCCL(ncclRecv, output + piece->receive_offset, piece->receive_bytes, ncclUint8, peer,
               communicator, stream));
  }
  ncclResult_t result = nccl.ncclGroupEnd();
  return ok && complete(self, result, "ncclGroupEnd", error);
}

static bool nccl_check(void *handle, struct error *error) {
  struct handle *self = handle;
  ncclResult_t state = ncclSuccess;
  return NCCL(ncclCommGetAsyncError, self->communicator, &state) &&
         explain(self, state, "NCCL", error);
}

static bool nccl_suspects_peer(void *handle) {
  const struct handle *self = handle;
  return self->result == ncclRemoteError || self->result == ncclSystemError;
}

static bool nccl_is_polling(void *handle) {
  uint64_t polled_at = atomic_load(&((struct handle *)handle)->polled_at);
  return polled_at && clock_now() < polled_at + POLLING_GAP;
}

// Revoking raises the flags that end NCCL's waits, and frees nothing.
static void nccl_interrupt(void *handle) {
  struct handle *self = handle;
  atomic_store(&self->is_interrupted, true);
  if (atomic_load(&self->is_blocking_and_made) && nccl.ncclCommRevoke &&
      atomic_load(&version) >= REVOKE_VERSION) {
    (void)nccl.ncclCommRevoke(self->communicator, 0);
  }
}

static void nccl_close(void *handle, bool abort) {
  struct handle *self = handle;
  struct error *error = &(struct error){0};
  if (self->communicator &&
      (abort || (nccl.ncclCommFinalize && !NCCL(ncclCommFinalize, self->communicator)))) {
    nccl.ncclCommAbort(self->communicator);
  } else if (self->communicator) {
    nccl.ncclCommDestroy(self->communicator);
  }
  free(self);
}

static const struct stream_adapter adapter = {
    .id_bytes = sizeof(ncclUniqueId),
    .new_id = nccl_new_id,
    .overlaps = nccl_overlaps,
    .create = nccl_create,
    .connect = nccl_connect,
    .enqueue = nccl_enqueue,
    .exchange = nccl_exchange,
    .check = nccl_check,
    .suspects_peer = nccl_suspects_peer,
    .is_polling = nccl_is_polling,
    .interrupt = nccl_interrupt,
    .close = nccl_close,
};

static void nccl_start(struct gate *gate, struct transfer *transfer) {
  stream_start(&adapter, gate, transfer);
}

const struct backend backend_nccl = {.name = "nccl",
                                     .device = &device_cuda,
                                     .probe = nccl_probe,
                                     .start = nccl_start,
                                     STREAM_BACKEND};
const struct backend backend_rccl = {.name = "rccl",
                                     .public_name = "nccl",
                                     .device = &device_rocm,
                                     .probe = rccl_probe,
                                     .start = nccl_start,
                                     STREAM_BACKEND};
