// The mpi backend, for Open MPI and the MPICH family. A handle is a pointer in Open MPI and an int
// in MPICH. Either is passed in a register, so one set of declarations with the wider type serves
// both.
#include <stdlib.h>

#include "backend/cpu_library/cpu_library.h"
#include "base/library.h"

#define THREAD_MULTIPLE 3
#define LEAST_TAG_LIMIT 32767

typedef uintptr_t handle;
typedef void user_function(void *input, void *output, const int *count, void *type);

#define MPI_FUNCTIONS(X)                                                                           \
  X(Get_library_version, char *, int *)                                                            \
  X(Init_thread, int *, char ***, int, int *)                                                      \
  X(Finalize, void)                                                                                \
  X(Error_string, int, char *, int *)                                                              \
  X(Comm_rank, handle, int *)                                                                      \
  X(Comm_size, handle, int *)                                                                      \
  X(Comm_set_errhandler, handle, handle)                                                           \
  X(Comm_group, handle, handle *)                                                                  \
  X(Group_incl, handle, int, const int *, handle *)                                                \
  X(Group_free, handle *)                                                                          \
  X(Comm_create_group, handle, handle, int, handle *)                                              \
  X(Comm_free, handle *)                                                                           \
  X(Type_contiguous, int, handle, handle *)                                                        \
  X(Type_commit, handle *)                                                                         \
  X(Op_create, user_function *, int, handle *)                                                     \
  X(Allreduce, const void *, void *, int, handle, handle, handle)                                  \
  X(Reduce, const void *, void *, int, handle, handle, int, handle)                                \
  X(Bcast, void *, int, handle, int, handle)                                                       \
  X(Allgather, const void *, int, handle, void *, int, handle, handle)                             \
  X(Isend, const void *, int, handle, int, int, handle, handle *)                                  \
  X(Irecv, void *, int, handle, int, int, handle, handle *)                                        \
  X(Wait, handle *, void *)

static struct {
#define X(name, ...) int (*name)(__VA_ARGS__);
  MPI_FUNCTIONS(X)
#undef X
} mpi;

// Loading Open MPI fills these in from its symbols. MPICH's are fixed numbers.
static struct constants { handle world, errors_return, sum, byte, f32, f64; } constants;
static const struct constants mpich_constants = {0x44000000, 0x54000001, 0x58000003,
                                                 0x4c00010d, 0x4c00040a, 0x4c00080b};

// MPI 5 has this function. It gives -1 unless the library has the standard ABI.
static int (*get_abi_version)(int *major, int *minor);

static const struct library_symbol symbols[] = {
#define X(name, ...) {"MPI_" #name, &mpi.name},
    MPI_FUNCTIONS(X)
#undef X
        {"ompi_mpi_comm_world", &constants.world, true},
    {"ompi_mpi_errors_return", &constants.errors_return, true},
    {"ompi_mpi_op_sum", &constants.sum, true},
    {"ompi_mpi_byte", &constants.byte, true},
    {"ompi_mpi_float", &constants.f32, true},
    {"ompi_mpi_double", &constants.f64, true},
    {"MPI_Abi_get_version", &get_abi_version, true},
    {0}};

static struct library library = {.variable = "DISTRUN_MPI_LIBRARY",
                                 .prefers_launcher_copy = true,
                                 .is_global = true, // Open MPI's plugins need its symbols
                                 .symbols = symbols};

static bool is_initialized;
static const void *in_place;
static handle types[DTYPE_COUNT], operators[DTYPE_COUNT][OP_AVG];
static cpu_library_combine *_Atomic combine;

// MPI tells an operator nothing but its data, so there is one function for each dtype and op.
#define EACH_OP(X, DTYPE) X(DTYPE, SUM) X(DTYPE, PROD) X(DTYPE, MIN) X(DTYPE, MAX)
#define DEFINE(DTYPE, OP)                                                                          \
  static void combine_##DTYPE##_##OP(void *input, void *output, const int *count, void *type) {    \
    combine(DTYPE_##DTYPE, OP_##OP, output, input, output, (size_t)*count);                        \
  }
#define X(DTYPE) EACH_OP(DEFINE, DTYPE)
DTYPES(X)
#undef X
static user_function *const user_functions[DTYPE_COUNT][OP_AVG] = {
#define ENTRY(DTYPE, OP) [DTYPE_##DTYPE][OP_##OP] = combine_##DTYPE##_##OP,
#define X(DTYPE) EACH_OP(ENTRY, DTYPE)
    DTYPES(X)
#undef X
};

static bool check(int result, const char *call, struct error *error) {
  char text[1024] = "";
  int length;
  if (result != 0) {
    mpi.Error_string(result, text, &length);
  }
  return result == 0 || error_set(error, "MPI_%s failed: %s", call, text);
}
#define CALL(name, ...) check(mpi.name(__VA_ARGS__), #name, error)

// Loads the library of the launcher's own family, which the launcher's variables reveal. distrun
// itself serves either family.
static bool load(struct error *error) {
  static const char *const mpich_names[] = {"libmpich.so.12", NULL};
  static const char *const all_names[] = {"libmpi.so.40", "libmpich.so.12", "libmpi.so.12", NULL};
  const char *job = getenv("PMIX_NAMESPACE");
  bool is_ours = job ? strncmp(job, "distrun-", strlen("distrun-")) == 0 : !getenv("PMI_FD");
  bool is_mpich = !is_ours && getenv("PMI_FD") && !getenv("OMPI_COMM_WORLD_SIZE");
  library.soname = is_mpich ? "libmpi.so.12" : "libmpi.so.40";
  library.other_sonames = is_mpich ? mpich_names : NULL;
  if (is_ours && !getenv("OMPI_COMM_WORLD_SIZE")) {
    library.other_sonames = all_names;
  }
  return library_load(&library, error);
}

static bool mpi_probe(struct backend_status *status) {
  if (!load(&status->reason)) {
    return false;
  }
  char text[8192] = "";
  int length;
  mpi.Get_library_version(text, &length);
  const char *number = text + strcspn(text, "0123456789");
  text_format(status->version, sizeof status->version, "%.*s", (int)strspn(number, "0123456789."),
              number);
  status->library = library.path;
  return true;
}

// MPI libraries disagree about NaN in min and max, they have no 16-bit reals, and Open MPI's vector
// code saturates small integers. So MPI does only the sums of f32 and f64 itself, and calls our
// kernels for the rest.
static bool make_operators(struct error *error) {
  bool made = true;
  for (enum dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
    made = made && CALL(Type_contiguous, (int)dtype_size(dtype), constants.byte, &types[dtype]) &&
           CALL(Type_commit, &types[dtype]);
    for (enum op op = 0; op < OP_AVG; op++) {
      made = made && CALL(Op_create, user_functions[dtype][op], 1, &operators[dtype][op]);
    }
  }
  types[DTYPE_F32] = constants.f32;
  types[DTYPE_F64] = constants.f64;
  operators[DTYPE_F32][OP_SUM] = operators[DTYPE_F64][OP_SUM] = constants.sum;
  return made;
}

// Only the first call starts MPI. It fails unless MPI's world is the same as ours.
static bool mpi_init(const struct backend_world *world, struct error *error) {
  if (is_initialized) {
    return true;
  }
  if (!load(error)) {
    return false;
  }
  int abi[2] = {-1, -1};
  if (get_abi_version && get_abi_version(&abi[0], &abi[1]) == 0 && abi[0] > 0) {
    return error_set(error, "the MPI library has the standard ABI, which distrun cannot use; "
                            "DISTRUN_MPI_LIBRARY must name libmpi.so, and not libmpi_abi.so");
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): MPI_IN_PLACE is such a pointer
  in_place = (const void *)(constants.world ? (intptr_t)1 : -1);
  if (!constants.world) {
    constants = mpich_constants;
  }
  int level;
  int own_rank;
  int size;
  if (!CALL(Init_thread, NULL, NULL, THREAD_MULTIPLE, &level) ||
      !CALL(Comm_set_errhandler, constants.world, constants.errors_return) ||
      !CALL(Comm_rank, constants.world, &own_rank) || !CALL(Comm_size, constants.world, &size)) {
    return false;
  }
  if (own_rank != world->rank || size != world->size) {
    return error_set(error,
                     "%s takes this process for rank %d of %d, and not %d of %d; %s must name "
                     "the launcher's own library",
                     library.path, own_rank, size, world->rank, world->size, library.variable);
  }
  if (level != THREAD_MULTIPLE) {
    return error_set(error, "%s lacks MPI_THREAD_MULTIPLE", library.path);
  }
  is_initialized = make_operators(error);
  return is_initialized;
}

static bool mpi_finalize(void) {
  if (!is_initialized) {
    return false;
  }
  is_initialized = false;
  mpi.Finalize();
  return true;
}

struct communicator {
  struct cpu_library_members members;
  handle comm;
};

static void *mpi_create(const struct cpu_library_members *members) {
  struct communicator *self = memory_zeroed(1, sizeof *self);
  self->members = *members;
  return self;
}

static bool mpi_connect(void *communicator, const char *id, struct error *error) {
  struct communicator *self = communicator;
  handle all = 0;
  handle chosen = 0;
  // The tag keeps apart the communicators that several threads make at once.
  return CALL(Comm_group, constants.world, &all) &&
         CALL(Group_incl, all, self->members.size, self->members.world_ranks, &chosen) &&
         CALL(Comm_create_group, constants.world, chosen,
              (int)(self->members.key % LEAST_TAG_LIMIT), &self->comm) &&
         CALL(Comm_set_errhandler, self->comm, constants.errors_return) &&
         CALL(Group_free, &chosen) && CALL(Group_free, &all);
}

static bool mpi_run(void *communicator, const struct operation *job, cpu_library_combine *ours,
                    struct error *error) {
  const struct communicator *self = communicator;
  int count = (int)job->count;
  const void *input = job->input == job->output ? in_place : job->input;
  combine = ours;
  switch (job->pattern) {
  case PATTERN_ALL_REDUCE:
    return CALL(Allreduce, input, job->output, count, types[job->dtype],
                operators[job->dtype][job->op], self->comm);
  case PATTERN_REDUCE:
    return CALL(Reduce, input, job->output, count, types[job->dtype],
                operators[job->dtype][job->op], job->root, self->comm);
  case PATTERN_BROADCAST:
    return CALL(Bcast, job->output, count, constants.byte, job->root, self->comm);
  default:
    input = job->input == (char *)job->output + (size_t)self->members.member * job->count
                ? in_place
                : job->input;
    return CALL(Allgather, input, count, constants.byte, job->output, count, constants.byte,
                self->comm);
  }
}

static int chunk_bytes(size_t bytes, size_t done) {
  return (int)size_min(bytes - done, CPU_LIBRARY_CALL_BYTES);
}

static handle *add_request(struct buffer *requests) {
  buffer_append(requests, &(handle){0}, sizeof(handle));
  return (handle *)(requests->data + requests->length) - 1;
}

static bool mpi_exchange(void *communicator, const char *input, char *output,
                         const struct piece *pieces, struct error *error) {
  const struct communicator *self = communicator;
  struct buffer requests = {0};
  bool ok = true;
  for (int step = 1; step < self->members.size; step++) {
    int peer = (self->members.member + step) % self->members.size;
    const struct piece *piece = &pieces[peer];
    for (size_t done = 0; ok && done < piece->receive_bytes; done += CPU_LIBRARY_CALL_BYTES) {
      ok = CALL(Irecv, output + piece->receive_offset + done,
                chunk_bytes(piece->receive_bytes, done), constants.byte, peer, 0, self->comm,
                add_request(&requests));
    }
    for (size_t done = 0; ok && done < piece->send_bytes; done += CPU_LIBRARY_CALL_BYTES) {
      ok = CALL(Isend, input + piece->send_offset + done, chunk_bytes(piece->send_bytes, done),
                constants.byte, peer, 0, self->comm, add_request(&requests));
    }
  }
  for (size_t at = 0; ok && at < requests.length; at += sizeof(handle)) {
    uint64_t status[4];
    ok = CALL(Wait, (handle *)(requests.data + at), status);
  }
  buffer_free(&requests);
  return ok;
}

static void mpi_close(void *communicator) {
  struct communicator *self = communicator;
  if (is_initialized && self->comm) {
    mpi.Comm_free(&self->comm);
  }
  free(self);
}

static void mpi_start(struct gate *gate, struct transfer *transfer) {
  static const struct cpu_library_adapter adapter = {.create = mpi_create,
                                                     .connect = mpi_connect,
                                                     .run = mpi_run,
                                                     .exchange = mpi_exchange,
                                                     .close = mpi_close};
  static const struct error error = {"MPI has not been started on this rank"};
  cpu_library_start(is_initialized ? &adapter : NULL, &error, gate, transfer);
}

const struct backend backend_mpi = {.name = "mpi",
                                    .needs_mpi_launcher = true,
                                    .probe = mpi_probe,
                                    .init = mpi_init,
                                    .finalize = mpi_finalize,
                                    .start = mpi_start,
                                    CPU_LIBRARY_BACKEND};
