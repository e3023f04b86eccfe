// The control memory of a node.
#include "control/control.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "base/resources.h"

struct node_view node;

static int doorbell = -1;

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
static size_t choose_size(int size, int world_size) {
  size_t wanted = (size < world_size ? 16 : 1) * GIB + (size_t)size * (size_t)size * 4 * KIB;
  size_t allowed = size_min(resources_limit(RLIMIT_AS) / 16, resources_limit(RLIMIT_FSIZE));
  return size_min(wanted, allowed);
}

static int node_of(const struct node_layout *layout, int rank) {
  return layout->nodes ? layout->nodes[rank] : 0;
}

static void initialise(size_t bytes, size_t header_bytes, int size,
                       const struct node_layout *layout) {
  struct node *shared = node.shared;
  shared->bytes = bytes;
  shared->size = size;
  shared->world_size = layout->world_size;
  shared->grace = 10 * CLOCK_SECOND;
  shared->crowded = size > layout->usable_cores;
  shared->gates.untouched = header_bytes;
  int *table = (int *)node_whereabouts(size);
  for (int rank = 0, own = 0, mirror = size; rank < layout->world_size; rank++) {
    int home = node_of(layout, rank);
    table[rank] = home == layout->own ? own++ : mirror++;
    shared->ranks[table[rank]].rank = rank;
    shared->ranks[table[rank]].node = home;
    shared->node_count = home < shared->node_count ? shared->node_count : home + 1;
  }
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&shared->gates.lock, &attributes);
  pthread_mutexattr_destroy(&attributes);
}

int node_create(const struct node_layout *layout, struct problem *problem) {
  int size = 0;
  for (int rank = 0; rank < layout->world_size; rank++) {
    size += node_of(layout, rank) == layout->own;
  }
  size_t header_bytes =
      size_round_up(sizeof(struct node) + (size_t)size * sizeof(struct whereabouts) +
                        (size_t)layout->world_size * (sizeof(struct node_rank) + sizeof(int)),
                    4 * KIB);
  size_t bytes = choose_size(size, layout->world_size);
  if (bytes < header_bytes) {
    problem_set(problem, "the limit on file size (ulimit -f) leaves no room for shared memory");
    return -1;
  }
  int descriptor = memfd_create("distrun-control", MFD_CLOEXEC);
  if (descriptor < 0 || ftruncate(descriptor, (off_t)bytes) < 0) {
    problem_set(problem, "cannot make the job's control memory: %s", strerror(errno));
  } else if (map(descriptor, bytes, problem)) {
    initialise(bytes, header_bytes, size, layout);
    return descriptor;
  }
  if (descriptor >= 0) {
    close(descriptor);
  }
  return -1;
}

static bool become_rank(int local_rank, struct problem *problem) {
  node.local_rank = local_rank;
  node.self = &node.shared->ranks[local_rank];
  node.self->pid = getpid();
  if (doorbell >= 0) {
    close(doorbell);
    doorbell = -1;
  }
  if (node.shared->node_count > 1) {
    doorbell =
        process_open_descriptor(node.shared->supervisor_pid, node.shared->doorbell, O_WRONLY);
  }
  return node.shared->node_count == 1 || doorbell >= 0 ||
         problem_set(problem, "cannot reach the supervisor through /proc: %s", strerror(errno));
}

bool node_join(int descriptor, int local_rank, struct problem *problem) {
  struct stat status;
  if (fstat(descriptor, &status) < 0) {
    return problem_set(problem, "the job's control memory is missing: %s", strerror(errno));
  }
  bool mapped = map(descriptor, (size_t)status.st_size, problem);
  close(descriptor);
  return mapped && become_rank(local_rank, problem);
}

bool node_leave(struct problem *problem) {
  int descriptor = node_create(&(struct node_layout){.world_size = 1, .usable_cores = 1}, problem);
  if (descriptor < 0) {
    return false;
  }
  close(descriptor);
  return become_rank(0, problem);
}

bool node_ensure(struct problem *problem) { return node.shared || node_leave(problem); }

// It fails only once the supervisor has gone, and then so has the job.
void node_tell_supervisor(uint64_t key) { descriptor_write_all(doorbell, &key, sizeof key); }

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
