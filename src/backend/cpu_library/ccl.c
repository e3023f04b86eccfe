// The ccl backend: oneCCL on CPU tensors, where its calls block, and on copies of Intel GPUs'
// tensors.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "backend/cpu_library/ccl_api.h"
#include "backend/cpu_library/cpu_library.h"
#include "backend/staged.h"
#include "base/library.h"

static struct { CCL_FUNCTIONS(LIBRARY_POINTER) } ccl;

#define LIBRARY_TABLE ccl
static const struct library_symbol symbols[] = {CCL_FUNCTIONS(LIBRARY_SYMBOL){0}};

static struct library library = {
    .soname = "libccl.so.2",
    .variable = "DISTRUN_CCL_LIBRARY",
    .directories = (const char *const[]){"CCL_ROOT", LIBRARY_ENVIRONMENTS, LIBRARY_USER_DIRECTORIES,
                                         "/opt/intel/oneapi/ccl/latest", NULL},
    .folders = (const char *const[]){"lib", NULL},
    .symbols = symbols};

struct communicator {
  onecclComm_t handle;
  int size, member;
  onecclUniqueId id;
};

static bool check(onecclResult_t result, const char *call, struct error *error) {
  const char *detail = result == onecclSuccess ? NULL : ccl.onecclGetLastError(NULL);
  return result == onecclSuccess ||
         error_set(error, "%s failed: %s%s%s", call, ccl.onecclGetErrorString(result),
                   detail && *detail ? ": " : "", detail ? detail : "");
}
#define CCL(name, ...) check(ccl.name(__VA_ARGS__), #name, error)

// Asking oneCCL for its version loads its plugins, and so shows whether any of them works.
static bool ccl_probe(struct backend_status *status) {
  struct error *error = &status->reason;
  int code = 0;
  if (!library_load(&library, error)) {
    return false;
  }
  status->library = library.path;
  if (!CCL(onecclGetVersion, &code)) {
    return false;
  }
  text_format(status->version, sizeof status->version, "%d.%d.%d", code / 10000, code / 100 % 100,
              code % 100);
  return true;
}

static void skip_exit_handlers(int status, void *unused) {
  (void)fflush(NULL);
  _exit(status);
}

// oneCCL's exit handlers would wait for the other ranks. Any of its set-up calls may add some, and
// the latest handler runs first, so we add ours again after each such call.
static bool after_setup(bool succeeded) {
  on_exit(skip_exit_handlers, NULL);
  return succeeded;
}

// As oneCCL starts, it lists its variables on standard output, whatever its log level. This starts
// it while standard output goes to /dev/null, so no other thread may be writing.
static bool start_silently(struct error *error) {
  onecclUniqueId unused;
  (void)fflush(stdout);
  int output = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
  int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
  bool is_hidden = output >= 0 && dup2(nowhere, STDOUT_FILENO) >= 0;
  bool started = library_load(&library, error) && after_setup(CCL(onecclGetUniqueId, &unused));
  (void)fflush(stdout);
  if (is_hidden) {
    dup2(output, STDOUT_FILENO);
  }
  close(nowhere);
  close(output);
  return started;
}

static void set_default(const char *variable, const char *value) { setenv(variable, value, 0); }

static void set_default_number(const char *variable, int number) {
  char text[16];
  text_format(text, sizeof text, "%d", number);
  set_default(variable, text);
}

// By default oneCCL expects Intel's launcher, spins while it waits, and logs to standard output.
// Variables that the user has set are kept.
static bool ccl_init(const struct backend_world *world, struct error *error) {
  set_default("CCL_PROCESS_LAUNCHER", "none");
  set_default_number("CCL_LOCAL_RANK", world->local_rank);
  set_default_number("CCL_LOCAL_SIZE", world->local_size);
  set_default("CCL_ATL_TRANSPORT", "ofi");
  set_default("CCL_KVS_IFACE", world->interface);
  set_default("FI_TCP_IFACE", world->interface);
  set_default("CCL_LOG_LEVEL", "error");
  set_default("CCL_YIELD", "sched_yield");
  set_default("CCL_SPIN_COUNT", "1");
  // Only a node's first rank prints, so the others can leave the start to their first transfer.
  return world->local_rank != 0 || start_silently(error);
}

static void *ccl_create(const struct cpu_library_members *members) {
  struct communicator *self = memory_zeroed(1, sizeof *self);
  self->size = members->size;
  self->member = members->member;
  return self;
}

static bool ccl_make_id(char *id, struct error *error) {
  onecclUniqueId made = {0};
  bool succeeded = after_setup(CCL(onecclGetUniqueId, &made));
  memcpy(id, &made, sizeof made);
  return succeeded;
}

static bool ccl_connect(void *communicator, const char *id, struct error *error) {
  struct communicator *self = communicator;
  memcpy(&self->id, id, sizeof self->id);
  return after_setup(
      CCL(onecclCommInitRank, &self->handle, (size_t)self->size, self->id, self->member));
}

// Whether oneCCL's min and max give NaN depends on the order of the ranks, and how it rounds 16-bit
// reals depends on the CPU. So those reductions are composed.
static bool ccl_reduces(enum pattern pattern, enum dtype dtype, enum op op) {
  return pattern != PATTERN_REDUCE_SCATTER && op != OP_AVG && dtype_size(dtype) != 2 &&
         dtype_is_common(dtype) && (op == OP_SUM || op == OP_PROD || !dtype_is_real(dtype));
}

static bool ccl_run(void *communicator, const struct operation *job, cpu_library_combine *combine,
                    struct error *error) {
  static const onecclDataType_t dtypes[DTYPE_COUNT] = {
      [DTYPE_F32] = onecclFloat32, [DTYPE_F64] = onecclFloat64, [DTYPE_I8] = onecclInt8,
      [DTYPE_U8] = onecclUint8,    [DTYPE_I32] = onecclInt32,   [DTYPE_U32] = onecclUint32,
      [DTYPE_I64] = onecclInt64,   [DTYPE_U64] = onecclUint64};
  static const onecclRedOp_t ops[OP_COUNT] = {
      [OP_SUM] = onecclSum, [OP_PROD] = onecclProd, [OP_MIN] = onecclMin, [OP_MAX] = onecclMax};
  onecclComm_t handle = ((struct communicator *)communicator)->handle;
#define DATA (void *)job->input, job->output, job->count, dtypes[job->dtype]
  switch (job->pattern) {
  case PATTERN_ALL_REDUCE:
    return CCL(onecclAllReduce, DATA, ops[job->op], handle, NULL);
  case PATTERN_REDUCE:
    return CCL(onecclReduce, DATA, ops[job->op], job->root, handle, NULL);
  case PATTERN_BROADCAST:
    return CCL(onecclBroadcast, DATA, job->root, handle, NULL);
  default:
    return CCL(onecclAllGather, DATA, handle, NULL);
  }
#undef DATA
}

static bool send_piece(const struct communicator *self, const char *input,
                       const struct piece *piece, int peer, struct error *error) {
  return piece->send_bytes == 0 || CCL(onecclSend, input + piece->send_offset, piece->send_bytes,
                                       onecclUint8, peer, self->handle, NULL);
}

static bool receive_piece(const struct communicator *self, char *output, const struct piece *piece,
                          int peer, struct error *error) {
  return piece->receive_bytes == 0 ||
         CCL(onecclRecv, output + piece->receive_offset, piece->receive_bytes, onecclUint8, peer,
             self->handle, NULL);
}

// On the CPU, oneCCL does not wait for a group of sends and receives. So the members meet in pairs,
// and in each pair the lower member sends first.
static bool ccl_exchange(void *communicator, const char *input, char *output,
                         const struct piece *pieces, struct error *error) {
  const struct communicator *self = communicator;
  bool ok = true;
  for (int round = 0; ok && round < self->size; round++) {
    int peer = (round + self->size - self->member) % self->size;
    if (self->member < peer) {
      ok = send_piece(self, input, &pieces[peer], peer, error) &&
           receive_piece(self, output, &pieces[peer], peer, error);
    } else {
      ok = receive_piece(self, output, &pieces[peer], peer, error) &&
           send_piece(self, input, &pieces[peer], peer, error);
    }
  }
  return ok;
}

// oneCCL's communicator is never destroyed: that would wait for all members, and is not safe on
// another thread.
static void ccl_close(void *communicator) { free(communicator); }

static void ccl_start(struct gate *gate, struct transfer *transfer) {
  static const struct cpu_library_adapter adapter = {.address_bytes = sizeof(onecclUniqueId),
                                                     .create = ccl_create,
                                                     .make_id = ccl_make_id,
                                                     .connect = ccl_connect,
                                                     .run = ccl_run,
                                                     .exchange = ccl_exchange,
                                                     .close = ccl_close,
                                                     .reduces = ccl_reduces,
                                                     .connects_in_turn = true};
  struct error error;
  cpu_library_start(library_load(&library, &error) ? &adapter : NULL, &error, gate, transfer);
}

const struct backend backend_ccl = {
    .name = "ccl", .probe = ccl_probe, .init = ccl_init, .start = ccl_start, CPU_LIBRARY_BACKEND};

static void ccl_xpu_start(struct gate *gate, struct transfer *transfer) {
  staged_start(&backend_ccl, gate, transfer);
}

const struct backend backend_ccl_xpu = {.name = "ccl_xpu",
                                        .public_name = "ccl",
                                        .device = &device_xpu,
                                        .on_host = &backend_ccl,
                                        .probe = ccl_probe,
                                        .init = ccl_init,
                                        .start = ccl_xpu_start,
                                        STAGED_BACKEND};
