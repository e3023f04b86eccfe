// The hccl backend: HCCL, as a stream adapter.
#include <stdlib.h>

#include "backend/stream/hccl_api.h"
#include "backend/stream/stream.h"
#include "base/library.h"

static struct { HCCL_FUNCTIONS(LIBRARY_POINTER) } hccl;

#define LIBRARY_TABLE hccl
static const struct library_symbol symbols[] = {HCCL_FUNCTIONS(LIBRARY_SYMBOL){0}};

static struct library library = {.soname = "libhccl.so",
                                 .variable = "DISTRUN_HCCL_LIBRARY",
                                 .directories = (const char *const[]){ACL_PLACES, NULL},
                                 .folders = (const char *const[]){"lib64", NULL},
                                 .symbols = symbols};

struct communicator_handle {
  void *communicator;
  int size, member;
};

// HCCL has no call that tells its version.
static bool hccl_probe(struct backend_status *status) {
  bool loaded = library_load(&library, &status->reason);
  status->library = loaded ? library.path : NULL;
  return loaded;
}

static bool check(HcclResult result, const char *call, struct error *error) {
  return result == HCCL_SUCCESS ||
         error_set(error, "%s failed: %s (HCCL error %u)", call,
                   hccl.HcclGetErrorString ? hccl.HcclGetErrorString(result) : "no message",
                   result);
}
#define HCCL(name, ...) check(hccl.name(__VA_ARGS__), #name, error)

static bool hccl_new_id(char *id, struct error *error) {
  return library_load(&library, error) && HCCL(HcclGetRootInfo, (HcclRootInfo *)id);
}

static void *hccl_create(int size, int member) {
  struct communicator_handle *self = memory_zeroed(1, sizeof *self);
  *self = (struct communicator_handle){NULL, size, member};
  return self;
}

static bool hccl_connect(void *handle, const char *id, struct error *error) {
  struct communicator_handle *self = handle;
  return library_load(&library, error) &&
         HCCL(HcclCommInitRootInfo, (uint32_t)self->size, (const HcclRootInfo *)id,
              (uint32_t)self->member, &self->communicator);
}

// The reductions that all A2 and A3 chips have. HCCL does not document what min and max make of
// NaN, nor whether i8 wraps, so those are composed.
static bool hccl_reduces(enum pattern pattern, enum dtype dtype, enum op op) {
  if (dtype == DTYPE_I32 || dtype == DTYPE_I64) {
    return op != OP_AVG;
  }
  if (dtype == DTYPE_F32 || dtype == DTYPE_F16) {
    return op == OP_SUM || op == OP_PROD;
  }
  return dtype == DTYPE_BF16 && op == OP_SUM;
}

static bool hccl_enqueue(void *handle, const struct operation *job, void *stream,
                         struct error *error) {
  static const HcclDataType dtypes[DTYPE_COUNT] = {
      [DTYPE_U8] = HCCL_DATA_TYPE_INT8, // u8 is moved, but never reduced
      [DTYPE_F32] = HCCL_DATA_TYPE_FP32,   [DTYPE_F16] = HCCL_DATA_TYPE_FP16,
      [DTYPE_BF16] = HCCL_DATA_TYPE_BFP16, [DTYPE_I32] = HCCL_DATA_TYPE_INT32,
      [DTYPE_I64] = HCCL_DATA_TYPE_INT64};
  static const HcclReduceOp ops[OP_COUNT] = {[OP_SUM] = HCCL_REDUCE_SUM,
                                             [OP_PROD] = HCCL_REDUCE_PROD,
                                             [OP_MIN] = HCCL_REDUCE_MIN,
                                             [OP_MAX] = HCCL_REDUCE_MAX};
  void *communicator = ((struct communicator_handle *)handle)->communicator;
  uint32_t root = (uint32_t)job->root;
  if (job->count == 0) {
    return true;
  }
#define DATA (void *)job->input, job->output, job->count, dtypes[job->dtype]
  switch (job->pattern) {
  case PATTERN_ALL_REDUCE:
    return HCCL(HcclAllReduce, DATA, ops[job->op], communicator, stream);
  case PATTERN_REDUCE:
    return HCCL(HcclReduce, DATA, ops[job->op], root, communicator, stream);
  case PATTERN_REDUCE_SCATTER:
    return HCCL(HcclReduceScatter, DATA, ops[job->op], communicator, stream);
  case PATTERN_BROADCAST:
    return HCCL(HcclBroadcast, job->output, job->count, dtypes[job->dtype], root, communicator,
                stream);
  default:
    return HCCL(HcclAllGather, DATA, communicator, stream);
  }
#undef DATA
}

static bool hccl_exchange(void *handle, const char *input, char *output, const struct piece *pieces,
                          void *stream, struct error *error) {
  const struct communicator_handle *self = handle;
  const struct piece *own = &pieces[self->member];
  HcclSendRecvItem *items = memory_zeroed(2 * (size_t)self->size, sizeof *items);
  uint32_t count = 0;
  for (int peer = 0; peer < self->size; peer++) {
    const struct piece *piece = &pieces[peer];
    if (piece != own && piece->send_bytes > 0) {
      items[count++] = (HcclSendRecvItem){HCCL_SEND, (char *)input + piece->send_offset,
                                          piece->send_bytes, HCCL_DATA_TYPE_INT8, (uint32_t)peer};
    }
    if (piece != own && piece->receive_bytes > 0) {
      items[count++] =
          (HcclSendRecvItem){HCCL_RECV, output + piece->receive_offset, piece->receive_bytes,
                             HCCL_DATA_TYPE_INT8, (uint32_t)peer};
    }
  }
  bool done = (own->send_bytes == 0 ||
               device_npu.accelerator->copy(output + own->receive_offset, input + own->send_offset,
                                            own->send_bytes, DIRECTION_ON_DEVICE, stream, error)) &&
              (count == 0 || HCCL(HcclBatchSendRecv, items, count, self->communicator, stream));
  free(items);
  return done;
}

static bool hccl_check(void *handle, struct error *error) {
  HcclResult state = HCCL_SUCCESS;
  return !hccl.HcclGetCommAsyncError ||
         (HCCL(HcclGetCommAsyncError, ((struct communicator_handle *)handle)->communicator,
               &state) &&
          check(state, "HCCL", error));
}

// HCCL cannot abort, so a communicator that has failed is never destroyed.
static void hccl_close(void *handle, bool abort) {
  const struct communicator_handle *self = handle;
  if (!abort && self->communicator) {
    hccl.HcclCommDestroy(self->communicator);
  }
  free(handle);
}

static void hccl_start(struct gate *gate, struct transfer *transfer) {
  static const struct stream_adapter adapter = {.id_bytes = sizeof(HcclRootInfo),
                                                .reduces = hccl_reduces,
                                                .new_id = hccl_new_id,
                                                .create = hccl_create,
                                                .connect = hccl_connect,
                                                .enqueue = hccl_enqueue,
                                                .exchange = hccl_exchange,
                                                .check = hccl_check,
                                                .close = hccl_close};
  stream_start(&adapter, gate, transfer);
}

const struct backend backend_hccl = {.name = "hccl",
                                     .device = &device_npu,
                                     .probe = hccl_probe,
                                     .start = hccl_start,
                                     STREAM_BACKEND};
