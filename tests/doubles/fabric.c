// Communicators for the doubles. Each pair of members has a mailbox, and a collective is the sends
// and receives of whole inputs, followed by a local reduction.
// The fault "device_hangs=1" makes operations run until they are aborted.
#include "fabric.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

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
    uint64_t location; // a digest of the member's host and device
  } members[MEMBER_LIMIT];
  struct mailbox mailboxes[MEMBER_LIMIT][MEMBER_LIMIT];
};

struct work {
  struct fabric *fabric;
  struct operation operation;
  char *parts; // every member's input to a reduction
  uint64_t signature;
  size_t count;
  struct fabric_move moves[2 * MEMBER_LIMIT];
};

// The communicator that has operations on this process's device.
static _Atomic(struct fabric *) launching;

struct fabric_id fabric_new_id(void) {
  int descriptor = memfd_create("double", MFD_CLOEXEC);
  RULE(ftruncate(descriptor, sizeof(struct fabric_memory)) == 0, "no memory for an id");
  return (struct fabric_id){getpid(), descriptor};
}

bool fabric_join(struct fabric *fabric, struct fabric_id id, int size, int member,
                 const char *host) {
  RULE(size <= MEMBER_LIMIT && member >= 0 && member < size, "rank %d of %d", member, size);
  RULE(double_current_device() >= 0, "a communicator is made before the device is set");
  char path[64];
  text_format(path, sizeof path, "/proc/%d/fd/%d", id.pid, id.descriptor);
  int descriptor = open(path, O_RDWR | O_CLOEXEC);
  struct fabric_memory *memory =
      mmap(NULL, sizeof *memory, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  close(descriptor);
  // If the process that made the id has ended, hang, since nothing would report that.
  while (memory == MAP_FAILED) {
    pause();
  }
  *fabric = (struct fabric){memory, sizeof *memory, size, member, double_current_device()};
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
  for (unsigned polls = 0; atomic_load(&memory->joined) < size;) {
    double_pause(&polls);
  }
  for (int a = 0; a < size; a++) {
    for (int b = a + 1; b < size; b++) {
      if (memory->members[a].location == memory->members[b].location &&
          memory->members[a].pid != memory->members[b].pid) {
        return false;
      }
    }
  }
  return true;
}

void fabric_leave(struct fabric *fabric) {
  for (unsigned polls = 0; atomic_load(&fabric->operations) > 0;) {
    double_pause(&polls);
  }
  munmap(fabric->memory, fabric->bytes);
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
    RULE(mailbox->signature == signature, "members differ in the operation, count, dtype or root");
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

static void run(void *argument) {
  struct work *work = argument;
  struct fabric *fabric = work->fabric;
  bool hangs = double_fault("device_hangs") > 0;
  bool finished = false;
  for (unsigned polls = 0; !finished && !atomic_load(&fabric->aborted);) {
    finished = !hangs;
    for (size_t i = 0; i < work->count && !hangs; i++) {
      if (advance_move(work, &work->moves[i])) {
        polls = 0;
      }
      finished &= work->moves[i].bytes == 0;
      if (polls > 100 && work->moves[i].bytes > 0 &&
          kill(fabric->memory->members[work->moves[i].peer].pid, 0) < 0) {
        atomic_store(&fabric->peer_died, true);
      }
    }
    if (!finished) {
      double_pause(&polls);
    }
  }
  if (finished && work->parts) {
    reduce_parts(work);
  }
  free(work->parts);
  if (atomic_load(&fabric->operations) == 1) {
    atomic_store(&launching, NULL);
  }
  atomic_fetch_sub(&fabric->operations, 1);
}

static void launch(struct work *work, void *stream) {
  struct fabric *fabric = work->fabric;
  RULE(double_current_device() == fabric->device, "the communicator's device is not current");
  struct fabric *other = atomic_exchange(&launching, fabric);
  RULE(!other || other == fabric,
       "two communicators run at once, in an order that ranks may not share");
  atomic_fetch_add(&fabric->operations, 1);
  double_enqueue(stream, run, work, sizeof *work);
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
  struct work work = {fabric, operation, NULL,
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
