// Makes, maps and joins the control memory of a node, and puts ranks to sleep on it.
#include "control/control.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/resources.h"

// The most that a rank needs for a short call when its caches are cold.
#define CROWDED_TURN (64 * CLOCK_MICROSECOND)

struct control_view control;

static bool map_memory(int descriptor, size_t bytes, struct error *error) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) {
    return error_set(error, "cannot map the job's control memory: %s", strerror(errno));
  }
  (void)madvise(memory, bytes, MADV_DONTDUMP);
  (void)madvise(memory, bytes, MADV_DONTFORK);
  control.shared = memory;
  return true;
}

// The file is sparse, so room for a channel between every pair of ranks costs nothing until a pair
// uses it.
static size_t choose_size(int size, int world_size) {
  size_t wanted = (size < world_size ? 16 : 1) * GIB + (size_t)size * (size_t)size * 4 * KIB;
  size_t allowed = size_min(resources_limit(RLIMIT_AS) / 16, resources_limit(RLIMIT_FSIZE));
  return size_min(wanted, allowed);
}

static int node_of(const struct control_layout *layout, int rank) {
  return layout->nodes ? layout->nodes[rank] : 0;
}

static void initialise(size_t bytes, size_t header_bytes, int size,
                       const struct control_layout *layout) {
  struct control_block *shared = control.shared;
  shared->bytes = bytes;
  shared->size = size;
  shared->world_size = layout->world_size;
  shared->grace = 10 * CLOCK_SECOND;
  shared->crowded = size > layout->usable_cores;
  if (shared->crowded) {
    shared->crowded_round = CROWDED_TURN * (size_t)size / size_max((size_t)layout->usable_cores, 1);
  }
  shared->gates.untouched = header_bytes;
  int *slot_of_rank = (int *)control_stack_snapshot(size);
  int next_local = 0;
  int next_mirror = size;
  for (int rank = 0; rank < layout->world_size; rank++) {
    int node = node_of(layout, rank);
    int slot = node == layout->own ? next_local++ : next_mirror++;
    slot_of_rank[rank] = slot;
    shared->ranks[slot].rank = rank;
    shared->ranks[slot].node = node;
    if (node >= shared->node_count) {
      shared->node_count = node + 1;
    }
  }
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&shared->gates.lock, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

int control_create(const struct control_layout *layout, struct error *error) {
  int size = 0;
  for (int rank = 0; rank < layout->world_size; rank++) {
    size += node_of(layout, rank) == layout->own;
  }
  size_t header_bytes =
      size_round_up(sizeof(struct control_block) + (size_t)size * sizeof(struct stack_snapshot) +
                        (size_t)layout->world_size * (sizeof(struct rank_slot) + sizeof(int)),
                    4 * KIB);
  size_t bytes = choose_size(size, layout->world_size);
  if (bytes < header_bytes) {
    error_set(error, "the limit on file size (ulimit -f) leaves no room for shared memory");
    return -1;
  }
  int descriptor = memfd_create("distrun-control", MFD_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, (off_t)bytes) < 0) {
    error_set(error, "cannot make the job's control memory: %s", strerror(errno));
  } else if (map_memory(descriptor, bytes, error)) {
    initialise(bytes, header_bytes, size, layout);
    return descriptor;
  }
  if (descriptor >= 0) {
    close(descriptor);
  }
  return -1;
}

uint64_t control_reserve(size_t bytes) {
  struct control_block *shared = control.shared;
  uint64_t offset = size_round_up(shared->gates.untouched, CONTROL_LARGEST_PAGE);
  bytes = size_round_up(bytes, CONTROL_LARGEST_PAGE);
  if (offset > shared->bytes || bytes > (shared->bytes - offset) / 2) {
    return 0;
  }
  shared->gates.untouched = offset + bytes;
  return offset;
}

static void take_slot(int slot) {
  control.slot = slot;
  control.self = &control.shared->ranks[slot];
  control.self->pid = getpid();
}

bool control_join(int descriptor, int slot, struct error *error) {
  struct stat status;
  if (fstat(descriptor, &status) < 0) {
    return error_set(error, "the job's control memory is missing: %s", strerror(errno));
  }
  bool mapped = map_memory(descriptor, (size_t)status.st_size, error);
  close(descriptor);
  if (mapped) {
    take_slot(slot);
  }
  return mapped;
}

bool control_become_singleton(struct error *error) {
  int descriptor =
      control_create(&(struct control_layout){.world_size = 1, .usable_cores = 1}, error);
  if (descriptor < 0) {
    return false;
  }
  close(descriptor);
  take_slot(0);
  return true;
}

bool control_ensure(struct error *error) {
  return control.shared || control_become_singleton(error);
}

static struct futex_word *own_futex(void) { return &control.shared->futexes[control.slot / 32]; }
static uint32_t own_bit(void) { return UINT32_C(1) << control.slot % 32; }

uint32_t control_prepare_sleep(void) {
  uint32_t generation = atomic_load(&own_futex()->generation);
  atomic_fetch_or(&own_futex()->sleepers, own_bit());
  atomic_thread_fence(memory_order_seq_cst);
  return generation;
}

void control_sleep(uint32_t generation, uint64_t deadline) {
  struct timespec until = clock_timespec(deadline);
  (void)syscall(SYS_futex, &own_futex()->generation, FUTEX_WAIT_BITSET, generation, &until, NULL,
                own_bit());
}

RARE void control_futex_wake(struct futex_word *futex, uint32_t ranks) {
  atomic_fetch_and(&futex->sleepers, ~ranks);
  atomic_fetch_add(&futex->generation, 1);
  (void)syscall(SYS_futex, &futex->generation, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, ranks);
}

void control_wake_all(void) {
  atomic_thread_fence(memory_order_seq_cst);
  for (int futex = 0; futex * 32 < control.shared->size; futex++) {
    control_wake(futex, UINT32_MAX);
  }
}

void control_wake_self(void) {
  atomic_thread_fence(memory_order_seq_cst);
  control_wake(control.slot / 32, own_bit());
}
