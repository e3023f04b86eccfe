// The nccl backend: NCCL and RCCL, which have the same API, as a stream adapter.
#include <stdlib.h>

#include "backend/stream/nccl_api.h"
#include "backend/stream/stream.h"
#include "base/clock.h"
#include "base/library.h"
#include "device/hip/api.h"

#define OLDEST_VERSION 21003 // 2.10.3, the first with avg and bf16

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

static bool explain(ncclResult_t result, const char *call, struct error *error) {
  if (result == ncclSuccess) {
    return true;
  }
  const char *detail = nccl.ncclGetLastError ? nccl.ncclGetLastError(NULL) : NULL;
  return error_set(error, "%s failed: %s%s%s", call, nccl.ncclGetErrorString(result),
                   detail && *detail ? ": " : "", detail ? detail : "");
}

// With NCCL_COMM_BLOCKING=0, any call may return while it is still in progress. This waits for such
// a call, which must complete before the next one.
static bool complete(ncclResult_t result, ncclComm_t communicator, const char *call,
                     struct error *error) {
  while (result == ncclInProgress && communicator) {
    sched_yield();
    ncclResult_t asked = nccl.ncclCommGetAsyncError(communicator, &result);
    if (asked != ncclSuccess) {
      result = asked;
    }
  }
  return explain(result, call, error);
}
#define NCCL(name, ...) complete(nccl.name(__VA_ARGS__), communicator, #name, error)

static bool is_usable(struct error *error) {
  struct backend_status status;
  return probe(accelerator_device() == &device_rocm ? &rccl_library : &nccl_library, &status) ||
         error_set(error, "%s", status.reason.text);
}

static bool nccl_new_id(char *bytes, struct error *error) {
  return is_usable(error) &&
         explain(nccl.ncclGetUniqueId((ncclUniqueId *)bytes), "ncclGetUniqueId", error);
}

static bool nccl_connect(void **handle, const char *bytes, int size, int member,
                         struct error *error) {
  if (!is_usable(error)) {
    return false;
  }
  ncclUniqueId id;
  memcpy(&id, bytes, sizeof id);
  ncclComm_t communicator = NULL;
  ncclResult_t result = nccl.ncclCommInitRank(&communicator, size, id, member);
  bool connected = complete(result, communicator, "ncclCommInitRank", error);
  *handle = connected ? communicator : NULL;
  return connected;
}

static bool nccl_enqueue(void *communicator, const struct operation *operation, void *stream,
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

static bool nccl_exchange(void *communicator, const char *input, char *output,
                          const struct piece *pieces, int size, void *stream, struct error *error) {
  if (!explain(nccl.ncclGroupStart(), "ncclGroupStart", error)) {
    return false;
  }
  bool ok = true;
  for (int peer = 0; ok && peer < size; peer++) {
    const struct piece *piece = &pieces[peer];
    ok = (piece->send_bytes == 0 || NCCL(ncclSend, input + piece->send_offset, piece->send_bytes,
                                         ncclUint8, peer, communicator, stream)) &&
         (piece->receive_bytes == 0 ||
          NCCL(ncclRecv, output + piece->receive_offset, piece->receive_bytes, ncclUint8, peer,
               communicator, stream));
  }
  ncclResult_t result = nccl.ncclGroupEnd();
  return ok && complete(result, communicator, "ncclGroupEnd", error);
}

static bool nccl_check(void *communicator, struct error *error) {
  ncclResult_t state = ncclSuccess;
  return NCCL(ncclCommGetAsyncError, communicator, &state) && explain(state, "NCCL", error);
}

static void nccl_close(void *communicator, bool abort) {
  struct error *error = &(struct error){0};
  if (abort || (nccl.ncclCommFinalize && !NCCL(ncclCommFinalize, communicator))) {
    nccl.ncclCommAbort(communicator);
  } else {
    nccl.ncclCommDestroy(communicator);
  }
}

static const struct stream_adapter adapter = {
    .id_bytes = sizeof(ncclUniqueId),
    .new_id = nccl_new_id,
    .connect = nccl_connect,
    .enqueue = nccl_enqueue,
    .exchange = nccl_exchange,
    .check = nccl_check,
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
