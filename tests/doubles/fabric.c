// Communicators for the doubles. Each pair of members has a mailbox, and a collective is the sends
// and receives of whole inputs, followed by a local reduction.
// The fault "device_hangs=1" makes operations run until they are aborted, and "in_flight" is looked
// up as each begins. DOUBLE_COLLECTIVE_MS is how long each holds its stream once its members have
// met.
//
// An operation begins only after all that this process has launched earlier have met their peers.
// So two ranks that launch in different orders wait for each other, which breaks a rule.
#include "fabric.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/clock.h"

#define MEMBER_LIMIT 16
#define MAIL_BYTES (128 * KIB)

struct mailbox {
  atomic_bool full;
  uint64_t signature; // of the operation, on which both sides must agree
  char data[MAIL_BYTES];
};

struct fabric_memory {
  atomic_int size, joined;
  struct {
    atomic_int pid;
    uint64_t location;      // a digest of the member's host and device
    atomic_bool has_closed; // it is dying
    atomic_bool connections[FABRIC_CONNECTION_LIMIT];
    atomic_uint begun[MEMBER_LIMIT]; // how many operations with each peer it has begun
    _Atomic uint64_t blocked_by;     // the uid of the fabric that its next operation waits behind
  } members[MEMBER_LIMIT];
  struct mailbox mailboxes[MEMBER_LIMIT][MEMBER_LIMIT];
};

// An operation, from its launch until it has finished.
struct launched {
  struct fabric *fabric;
  bool has_begun, has_met;
  TAILQ_ENTRY(launched) all;
};

struct work {
  struct launched *launched;
  struct fabric *fabric;
  struct operation operation;
  char *parts; // every member's input to a reduction
  uint64_t signature;
  uint64_t since;
  size_t count;
  struct fabric_move moves[2 * MEMBER_LIMIT];
};

static pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, launched) on_device = TAILQ_HEAD_INITIALIZER(on_device);
static struct buffer joined; // pointers to the fabrics that have not been left

static void close_connections(void) {
  pthread_mutex_lock(&device_lock);
  for (size_t i = 0; i < joined.length / sizeof(void *); i++) {
    const struct fabric *fabric = ((struct fabric **)joined.data)[i];
    if (fabric) {
      fabric->memory->members[fabric->member].has_closed = true;
    }
  }
  pthread_mutex_unlock(&device_lock);
}

struct fabric_id fabric_new_id(void) {
  int descriptor = memfd_create("double", MFD_CLOEXEC);
  RULE(ftruncate(descriptor, sizeof(struct fabric_memory)) == 0, "no memory for an id");
  return (struct fabric_id){getpid(), descriptor};
}

void fabric_join(struct fabric *fabric, struct fabric_id id, int size, int member,
                 const char *host) {
  RULE(size <= MEMBER_LIMIT && member >= 0 && member < size, "rank %d of %d", member, size);
  RULE(double_current_device() >= 0, "a communicator is made before the device is set");
  char path[64];
  text_format(path, sizeof path, "/proc/%d/fd/%d", id.pid, id.descriptor);
  int descriptor = open(path, O_RDWR | O_CLOEXEC);
  struct fabric_memory *memory =
      mmap(NULL, sizeof *memory, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  close(descriptor);
  // If the process that made the id has ended, nobody comes, and nothing reports that.
  if (memory == MAP_FAILED) {
    memory = mmap(NULL, sizeof *memory, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  *fabric = (struct fabric){memory, (uint64_t)id.pid << 32 | (uint64_t)id.descriptor, size, member,
                            double_current_device()};
  pthread_mutex_lock(&device_lock);
  buffer_append(&joined, &fabric, sizeof(void *));
  double_close_connections = close_connections;
  pthread_mutex_unlock(&device_lock);
  int other_size = atomic_exchange(&memory->size, size);
  RULE(other_size == 0 || other_size == size, "members disagree on the size");
  RULE(atomic_exchange(&memory->members[member].pid, getpid()) == 0,
       "an id or a rank is used twice");
  uint64_t location = (uint64_t)fabric->device;
  for (const char *letter = host; letter && *letter; letter++) {
    location = digest_add(location, (uint64_t)*letter);
  }
  memory->members[member].location = location;
  atomic_fetch_add(&memory->joined, 1);
}

bool fabric_has_joined(const struct fabric *fabric) {
  return atomic_load(&fabric->memory->joined) == fabric->size;
}

bool fabric_has_duplicates(const struct fabric *fabric) {
  const struct fabric_memory *memory = fabric->memory;
  for (int a = 0; a < fabric->size; a++) {
    for (int b = a + 1; b < fabric->size; b++) {
      if (memory->members[a].location == memory->members[b].location &&
          memory->members[a].pid != memory->members[b].pid) {
        return true;
      }
    }
  }
  return false;
}

bool fabric_connect(struct fabric *fabric, int own, int peer, int theirs) {
  fabric->memory->members[fabric->member].connections[own] = true;
  bool is_connected = true;
  for (int member = 0; member < fabric->size; member++) {
    is_connected &=
        (peer >= 0 && member != peer) || fabric->memory->members[member].connections[theirs];
  }
  return is_connected;
}

int fabric_count_running(void) {
  int count = 0;
  pthread_mutex_lock(&device_lock);
  const struct launched *each;
  TAILQ_FOREACH (each, &on_device, all) {
    count += each->has_begun;
  }
  pthread_mutex_unlock(&device_lock);
  return count;
}

void fabric_leave(struct fabric *fabric) {
  for (unsigned polls = 0; atomic_load(&fabric->operations) > 0 || fabric_count_running() > 0;) {
    double_pause(&polls);
  }
  pthread_mutex_lock(&device_lock);
  for (size_t i = 0; i < joined.length / sizeof(void *); i++) {
    struct fabric **entry = (struct fabric **)joined.data + i;
    *entry = *entry == fabric ? NULL : *entry;
  }
  pthread_mutex_unlock(&device_lock);
  munmap(fabric->memory, sizeof *fabric->memory);
}

// Moves up to one mailbox of data, if the other side is ready. Returns whether it did.
static bool advance_move(const struct work *work, struct fabric_move *move) {
  struct fabric *fabric = work->fabric;
  int from = move->receives ? move->peer : fabric->member;
  struct mailbox *mailbox =
      &fabric->memory->mailboxes[from][move->receives ? fabric->member : move->peer];
  if (move->bytes == 0 || atomic_load(&mailbox->full) != move->receives) {
    return false;
  }
  size_t step = size_min(move->bytes, MAIL_BYTES);
  uint64_t signature = digest_add(work->signature, move->bytes);
  if (move->receives) {
    if (mailbox->signature != signature) { // Members whose calls differ hang.
      return false;
    }
    memcpy(move->data, mailbox->data, step);
  } else {
    mailbox->signature = signature;
    memcpy(mailbox->data, move->data, step);
  }
  atomic_store(&mailbox->full, !move->receives);
  move->data += step;
  move->bytes -= step;
  return true;
}

static void reduce_parts(const struct work *work) {
  const struct operation *operation = &work->operation;
  enum dtype dtype = operation->dtype;
  int size = work->fabric->size;
  _Alignas(8) char rounded[8];
  element_store(dtype, rounded, 0, scalar_real(1.0 / size));
  struct scalar share = element_load(dtype, rounded, 0);
  // Imitates NCCL before 2.29.7, which drops the tail of a one-rank average.
  size_t count =
      size == 1 && operation->op == OP_AVG ? operation->count / 16 * 16 : operation->count;
  for (int member = size - 1; member >= 0; member--) {
    for (size_t i = 0; i < count; i++) {
      struct scalar value = element_load(dtype, work->parts, (size_t)member * operation->count + i);
      if (operation->op == OP_AVG) {
        value = element_combine(dtype, OP_PROD, value, share);
      }
      if (member < size - 1) {
        value =
            element_combine(dtype, operation->op, element_load(dtype, operation->output, i), value);
      }
      element_store(dtype, operation->output, i, value);
    }
  }
}

// Whether a member of `ours` that is also in `theirs` has it the other way round.
static bool is_order_crossed(const struct fabric *ours, const struct fabric *theirs) {
  for (int member = 0; member < theirs->size; member++) {
    if (member != theirs->member && theirs->memory->members[member].blocked_by == ours->uid) {
      return true;
    }
  }
  return false;
}

// Begins the operation, if it may. `crossed_since` is for a wait that the launch order causes.
static bool try_to_begin(struct launched *self, uint64_t *crossed_since) {
  struct fabric *fabric = self->fabric;
  pthread_mutex_lock(&device_lock);
  const struct launched *earlier = TAILQ_FIRST(&on_device);
  for (; earlier != self && earlier->has_met && earlier->fabric != fabric;
       earlier = TAILQ_NEXT(earlier, all)) {
    RULE(fabric->overlaps, "two communicators run at once, and the library does not order them");
  }
  bool is_behind_other = earlier != self && earlier->fabric != fabric && earlier->has_begun;
  RULE(!is_behind_other || fabric->overlaps,
       "two communicators run at once, and the library does not order them");
  fabric->memory->members[fabric->member].blocked_by = is_behind_other ? earlier->fabric->uid : 0;
  if (!is_behind_other || !is_order_crossed(fabric, earlier->fabric)) {
    *crossed_since = clock_now();
  }
  RULE(clock_now() - *crossed_since < CLOCK_SECOND / 2,
       "two ranks launch the operations of two communicators in different orders");
  self->has_begun = earlier == self;
  pthread_mutex_unlock(&device_lock);
  return self->has_begun;
}

static void look_for_deaths(const struct work *work) {
  struct fabric *fabric = work->fabric;
  for (size_t i = 0; i < work->count; i++) {
    int peer = work->moves[i].peer;
    if (work->moves[i].bytes > 0 && (fabric->memory->members[peer].has_closed ||
                                     kill(fabric->memory->members[peer].pid, 0) < 0)) {
      atomic_store(&fabric->peer_died, true);
    }
  }
}

// Polls until `is_done`, and returns false after an abort.
static bool await(struct work *work, bool (*is_done)(struct work *, unsigned *)) {
  for (unsigned polls = 0; !atomic_load(&work->fabric->aborted); double_pause(&polls)) {
    if (is_done(work, &polls)) {
      return true;
    }
    if (polls > 100) {
      look_for_deaths(work);
    }
  }
  return false;
}

static bool has_begun(struct work *work, unsigned *polls) {
  return try_to_begin(work->launched, &work->since);
}

static bool has_met(struct work *work, unsigned *polls) {
  const struct fabric *fabric = work->fabric;
  bool has_all = true;
  for (size_t i = 0; i < work->count; i++) {
    int peer = work->moves[i].peer;
    has_all &= fabric->memory->members[peer].begun[fabric->member] >=
               fabric->memory->members[fabric->member].begun[peer];
  }
  return has_all;
}

static bool has_moved_all(struct work *work, unsigned *polls) {
  bool finished = true;
  for (size_t i = 0; i < work->count; i++) {
    *polls = advance_move(work, &work->moves[i]) ? 0 : *polls;
    finished &= work->moves[i].bytes == 0;
  }
  return finished;
}

static bool never(struct work *work, unsigned *polls) { return false; }

static bool meet(struct work *work) {
  struct fabric *fabric = work->fabric;
  bool is_peer[MEMBER_LIMIT] = {0};
  for (size_t i = 0; i < work->count; i++) {
    is_peer[work->moves[i].peer] = true;
  }
  for (int peer = 0; peer < fabric->size; peer++) {
    fabric->memory->members[fabric->member].begun[peer] += is_peer[peer];
  }
  bool is_met = await(work, has_met);
  pthread_mutex_lock(&device_lock);
  work->launched->has_met = is_met;
  pthread_mutex_unlock(&device_lock);
  return is_met;
}

static bool hold_stream(const struct work *work) {
  const char *milliseconds = getenv("DOUBLE_COLLECTIVE_MS");
  uint64_t until =
      clock_now() + (milliseconds ? strtoul(milliseconds, NULL, 10) : 0) * CLOCK_MILLISECOND;
  for (uint64_t now; (now = clock_now()) < until && !atomic_load(&work->fabric->aborted);) {
    usleep((useconds_t)size_min((until - now) / CLOCK_MICROSECOND + 1, 5000));
  }
  return !atomic_load(&work->fabric->aborted);
}

static void run(void *argument) {
  struct work *work = argument;
  work->since = clock_now();
  bool finished = await(work, has_begun) && meet(work) && hold_stream(work);
  (void)double_fault("in_flight");
  finished = finished && await(work, double_fault("device_hangs") > 0 ? never : has_moved_all);
  if (finished && work->parts) {
    reduce_parts(work);
  }
  free(work->parts);
  pthread_mutex_lock(&device_lock);
  TAILQ_REMOVE(&on_device, work->launched, all);
  pthread_mutex_unlock(&device_lock);
  free(work->launched);
  atomic_fetch_sub(&work->fabric->operations, 1);
}

static void launch(struct work *work, void *stream) {
  struct fabric *fabric = work->fabric;
  RULE(double_current_device() == fabric->device, "the communicator's device is not current");
  work->launched = memory_zeroed(1, sizeof *work->launched);
  work->launched->fabric = fabric;
  atomic_fetch_add(&fabric->operations, 1);
  pthread_mutex_lock(&device_lock);
  TAILQ_INSERT_TAIL(&on_device, work->launched, all);
  double_enqueue(stream, run, work, sizeof *work);
  pthread_mutex_unlock(&device_lock);
}

static void add_move(struct work *work, const char *data, size_t bytes, int peer, bool receives) {
  work->moves[work->count++] = (struct fabric_move){(char *)data, bytes, peer, receives};
}

void fabric_enqueue(struct fabric *fabric, struct operation operation, void *stream) {
  enum pattern pattern = operation.pattern;
  size_t part = operation.count * dtype_size(operation.dtype);
  bool has_root = pattern == PATTERN_REDUCE || pattern == PATTERN_BROADCAST;
  RULE(!has_root || (operation.root >= 0 && operation.root < fabric->size), "no such root");
  bool is_root = operation.root == fabric->member;
  size_t input_bytes = pattern == PATTERN_REDUCE_SCATTER
                           ? part * (size_t)fabric->size
                           : part * (pattern != PATTERN_BROADCAST || is_root);
  size_t output_bytes = pattern == PATTERN_ALL_GATHER
                            ? part * (size_t)fabric->size
                            : part * (pattern != PATTERN_REDUCE || is_root);
  const char *input = double_device_pointer(operation.input, input_bytes, "the input");
  char *output = operation.output =
      double_device_pointer(operation.output, output_bytes, "the output");
  size_t own = (size_t)fabric->member * part;
  RULE(!input || !output || input >= output + output_bytes || output >= input + input_bytes ||
           input + (pattern == PATTERN_REDUCE_SCATTER ? own : 0) ==
               output + (pattern == PATTERN_ALL_GATHER ? own : 0),
       "the input and the output overlap, but not in place");
  if (part == 0) {
    return;
  }
  uint64_t kind = pattern * 64 + operation.dtype * OP_COUNT + operation.op + 1;
  struct work work = {NULL, fabric, operation, NULL,
                      digest_add(kind, has_root ? (uint64_t)operation.root : 0)};
  bool reduces = pattern != PATTERN_BROADCAST && pattern != PATTERN_ALL_GATHER;
  work.parts = reduces && output ? memory_zeroed((size_t)fabric->size, part) : NULL;
  for (int peer = 0; peer < fabric->size; peer++) {
    size_t offset = (size_t)peer * part;
    if (input && (pattern != PATTERN_REDUCE || peer == operation.root)) {
      add_move(&work, input + (pattern == PATTERN_REDUCE_SCATTER ? offset : 0), part, peer, false);
    }
    if (output && (pattern != PATTERN_BROADCAST || peer == operation.root)) {
      add_move(&work, (reduces ? work.parts : output) + (pattern == PATTERN_BROADCAST ? 0 : offset),
               part, peer, true);
    }
  }
  launch(&work, stream);
}

void fabric_enqueue_moves(struct fabric *fabric, const struct fabric_move *moves, size_t count,
                          void *stream) {
  struct work work = {.fabric = fabric};
  RULE(count <= LENGTH(work.moves), "too many operations in one group");
  int unmatched_to_self = 0;
  for (size_t i = 0; i < count; i++) {
    const struct fabric_move *move = &moves[i];
    RULE(move->peer >= 0 && move->peer < fabric->size, "no such peer");
    if (move->peer == fabric->member) {
      unmatched_to_self += move->receives ? -1 : 1;
    }
    add_move(&work, double_device_pointer(move->data, move->bytes, "a send or a receive"),
             move->bytes, move->peer, move->receives);
  }
  RULE(unmatched_to_self == 0, "a send to oneself needs its receive in the same group");
  launch(&work, stream);
}
