// The control memory of a node.
#include "core/node.h"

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

struct node_view node;

static bool map(int descriptor, size_t bytes, struct problem *problem) {
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) {
    return problem_set(problem, "cannot map the job's control memory: %s", strerror(errno));
  }
  (void)madvise(memory, bytes, MADV_DONTDUMP);
  (void)madvise(memory, bytes, MADV_DONTFORK);
  node.shared = memory;
  return true;
}

// The file is sparse: room for every pair of ranks to have a channel costs nothing until used.
static size_t choose_size(int size) {
  size_t wanted = GIB + (size_t)size * (size_t)size * 4 * KIB;
  size_t allowed = size_min(resources_limit(RLIMIT_AS) / 16, resources_limit(RLIMIT_FSIZE));
  return size_min(wanted, allowed);
}

static void initialise(size_t bytes, size_t header_bytes, int size, int usable_cores) {
  struct node *shared = node.shared;
  shared->bytes = bytes;
  shared->size = size;
  shared->world_size = size;
  shared->grace = 10 * CLOCK_SECOND;
  shared->crowded = size > usable_cores;
  shared->gates.untouched = header_bytes;
  for (int i = 0; i < size; i++) {
    shared->ranks[i].rank = i;
  }
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&shared->gates.lock, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

int node_create(int size, int usable_cores, struct problem *problem) {
  size_t rank_bytes = sizeof(struct node_rank) + sizeof(struct whereabouts);
  size_t header_bytes = size_round_up(sizeof(struct node) + (size_t)size * rank_bytes, 4 * KIB);
  size_t bytes = choose_size(size);
  if (bytes < header_bytes) {
    problem_set(problem, "the limit on file size (ulimit -f) leaves no room for shared memory");
    return -1;
  }
  int descriptor = memfd_create("distrun-control", MFD_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, (off_t)bytes) < 0) {
    problem_set(problem, "cannot make the job's control memory: %s", strerror(errno));
  } else if (map(descriptor, bytes, problem)) {
    initialise(bytes, header_bytes, size, usable_cores);
    return descriptor;
  }
  if (descriptor >= 0) {
    close(descriptor);
  }
  return -1;
}

static void become_rank(int local_rank) {
  node.local_rank = local_rank;
  node.self = &node.shared->ranks[local_rank];
  node.self->pid = getpid();
}

bool node_join(int descriptor, int local_rank, struct problem *problem) {
  struct stat status;
  if (fstat(descriptor, &status) < 0) {
    return problem_set(problem, "the job's control memory is missing: %s", strerror(errno));
  }
  bool mapped = map(descriptor, (size_t)status.st_size, problem);
  close(descriptor);
  if (mapped) {
    become_rank(local_rank);
  }
  return mapped;
}

bool node_ensure(struct problem *problem) {
  if (!node.shared) {
    int descriptor = node_create(1, 1, problem);
    if (descriptor < 0) {
      return false;
    }
    close(descriptor);
    become_rank(0);
  }
  return true;
}

int node_find(int world_rank) {
  const struct node *shared = node.shared;
  // Ranks are usually contiguous on a node, so the search starts where that would put it.
  int guess = world_rank - shared->ranks[0].rank;
  int start = guess >= 0 && guess < shared->size ? guess : 0;
  for (int i = 0; i < shared->size; i++) {
    int local_rank = (start + i) % shared->size;
    if (shared->ranks[local_rank].rank == world_rank) {
      return local_rank;
    }
  }
  return -1;
}

static struct bell *own_bell(void) { return &node.shared->bells[node.local_rank / 32]; }
static uint32_t own_bit(void) { return UINT32_C(1) << node.local_rank % 32; }

uint32_t node_take_ticket(void) {
  uint32_t ticket = atomic_load(&own_bell()->rings);
  atomic_fetch_or(&own_bell()->sleepers, own_bit());
  atomic_thread_fence(memory_order_seq_cst);
  return ticket;
}

void node_sleep(uint32_t ticket, uint64_t deadline) {
  struct timespec until = clock_timespec(deadline);
  (void)syscall(SYS_futex, &own_bell()->rings, FUTEX_WAIT_BITSET, ticket, &until, NULL, own_bit());
}

RARE void node_ring(struct bell *bell, uint32_t ranks) {
  atomic_fetch_and(&bell->sleepers, ~ranks);
  atomic_fetch_add(&bell->rings, 1);
  (void)syscall(SYS_futex, &bell->rings, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, ranks);
}

void node_wake_all(void) {
  atomic_thread_fence(memory_order_seq_cst);
  for (int bell = 0; bell * 32 < node.shared->size; bell++) {
    node_wake(bell, UINT32_MAX);
  }
}

void node_wake_self(void) {
  atomic_thread_fence(memory_order_seq_cst);
  node_wake(node.local_rank / 32, own_bit());
}
