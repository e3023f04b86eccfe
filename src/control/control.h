// The control memory, which a job's ranks on one node share with their supervisor. It holds each
// rank's state and last call, the futex words that waiting ranks sleep on, and the arena from which
// gates are allocated.
//
// Every rank of the world has an entry in it, and the index of that entry is the rank's slot. The
// node's own ranks have the first `size` slots. The other slots are mirrors: copies of the entries
// of ranks on other nodes, which the supervisor keeps up to date.
#pragma once

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "control/call.h"
#include "control/stack_snapshot.h"

#define NODE_RANK_LIMIT 1024
#define CONTROL_FUTEX_WORDS (NODE_RANK_LIMIT / 32)
#define CONTROL_GROUP_NAME_BYTES 48
// The CPU fetches neighbouring cache lines in pairs, so data that two different cores write is kept
// this far apart.
#define CONTROL_SPACING 128

// A part of the control memory that is mapped by itself must start at a multiple of this.
#define CONTROL_LARGEST_PAGE (64 * KIB)

enum rank_state { RANK_RUNNING, RANK_EXITED, RANK_FAILED };

// A rank's latest call. The supervisor can still read it after the rank has ended, however it
// ended.
struct last_call {
  uint64_t calls; // how many calls the rank has begun
  struct call call;
  bool receiving;
  bool inside;                    // the call has been slow, or has failed, and has not succeeded
  _Atomic uint64_t waiting_since; // when the call became slow; 0 once it has ended
  // Looking up the script's line would double the time of a fast call. So a rank looks it up for
  // calls that are slow or fail, and for this many other calls. The supervisor refills the count in
  // each of its ticks.
  _Atomic int lookups_left;
  char location[256]; // file:line
};

static inline void last_call_begin(struct last_call *last_call, const struct call *call,
                                   bool receiving) {
  last_call->calls++;
  last_call->call = *call;
  last_call->receiving = receiving;
  last_call->inside = false;
  last_call->location[0] = '\0';
}

// Where the chains of waits end that start at a rank's wait on another node. The hub finds them.
struct wait_origins {
  uint64_t version; // of the wait that they belong to
  int count;
  int ranks[16]; // any further ones are left out
};

// `count` world ranks that are `step` apart.
struct rank_range {
  int first, step, count;
};

// Where a rank's script is blocked, for the wait graph.
struct wait_state {
  _Atomic uint64_t version; // odd while blocked; changes whenever any of the rank's work moves
  _Atomic uint64_t passes;  // how often the rank has tried all its work and moved nothing
  uint64_t gate;            // the offset of the awaited gate's area in the control memory
  uint64_t sequence;
  struct call call;
  uint32_t sync_seq;
  struct rank_range any; // unless it is empty, any one of these ranks may end the wait
  struct wait_origins origins;
};

// A rank's latest wait that timed out.
struct last_timeout {
  _Atomic uint64_t since, until;
  _Atomic int origin; // the world rank that caused it; the lowest, if there were several
};

// The link of a waiting rank that has been silent for longest, when it last looked.
struct silent_link {
  int rank; // at the other end
  uint64_t silent_for, seen_at;
};

#define CONTROL_CALLS_DIFFER UINT64_MAX

struct rank_slot {
  // Other ranks read these fields often, and they are seldom written.
  alignas(CONTROL_SPACING) _Atomic int state;
  int rank; // in the world
  int node;
  int pid;
  int heap_descriptor;
  _Atomic uint64_t stopped_since; // when a signal like SIGSTOP stopped the rank, or 0
  // When the rank's latest guard ended. CLOCK_NEVER while the rank runs a guard or waits for one.
  _Atomic uint64_t guard_until;
  struct last_timeout last_timeout;
  // Where the rank listens for links from other nodes. The port is 0 until that is known here.
  char host[64], address[64];
  _Atomic int port;
  struct silent_link silent_link;
  // The latest await_checks message that the checker has answered, or CONTROL_CALLS_DIFFER.
  _Atomic uint64_t checked_request;

  alignas(CONTROL_SPACING) struct wait_state wait_state;
  struct last_call last_call;
};

// Each 32 slots share one futex word, so that one system call wakes any set of those ranks.
struct futex_word {
  alignas(CONTROL_SPACING) _Atomic uint32_t generation;
  _Atomic uint32_t sleepers; // a bit for each rank that sleeps, or is about to
};

// The hash table of gate areas. All its entries are offsets in the control memory, with 0 for none.
struct gate_table {
  pthread_mutex_t lock; // robust, since its holder may die
  uint64_t untouched;   // the offset from which the arena is unused
  uint64_t freed[32];   // lists of free areas, by the logarithm of their size
  uint64_t buckets[1024];
};

struct control_block {
  size_t bytes;
  int size; // how many ranks are on this node
  int world_size;
  int node_count;
  char address[64]; // the address at which the other nodes reach this node
  int supervisor_pid;
  char descriptor_socket[64]; // may be empty; see control/descriptor_client.h
  unsigned char key[32];      // the same on all nodes, and fresh for each attempt
  int hub_node;
  _Atomic bool has_lost_hub;
  _Atomic bool has_warned_of_kernels;
  uint64_t heartbeat;     // how long a node may be silent before it is lost
  int doorbell;           // the supervisor's descriptor of the pipe of control/doorbell.h
  bool crowded;           // ranks outnumber usable cores, so spinning only steals time
  uint64_t crowded_round; // then, how long it takes until all ranks of a core have had a turn
  bool supervised;        // a supervisor searches for deadlocks, so the ranks do not
  bool keeps_going;       // the other ranks outlive a rank that dies
  uint64_t grace;         // how long a failed collective may take to abort
  _Atomic uint64_t paused_until; // CLOCK_NEVER while the job is suspended
  uint64_t trace_rings;          // an offset, or 0; see control/trace.h
  uint64_t call_logs;            // an offset, or 0; see control/call_log.h
  struct futex_word futexes[CONTROL_FUTEX_WORDS];
  struct gate_table gates;
  // One entry for each slot. After them come a stack snapshot for each of the node's own ranks,
  // and then the table that control_find_slot reads.
  struct rank_slot ranks[];
};

// This process's view of the control memory. `self` is NULL in the supervisor.
extern struct control_view {
  struct control_block *shared;
  struct rank_slot *self;
  int slot;
} control;

static inline struct stack_snapshot *control_stack_snapshot(int slot) {
  return (struct stack_snapshot *)&control.shared->ranks[control.shared->world_size] + slot;
}

static inline bool control_is_local(int slot) { return slot < control.shared->size; }

// Returns the slot of a world rank, which may be a mirror, or -1 if the world has no such rank.
static inline int control_find_slot(long long world_rank) {
  const int *table = (const int *)control_stack_snapshot(control.shared->size);
  return world_rank >= 0 && world_rank < control.shared->world_size ? table[world_rank] : -1;
}

struct control_layout {
  int world_size;
  const int *nodes; // the node of each rank; NULL puts all ranks on node 0
  int own;          // this node, which may have no ranks
  int usable_cores;
};

// Makes and maps the control memory. Returns its descriptor, or -1.
int control_create(const struct control_layout *layout, struct error *error);
// Maps the control memory, takes `slot` as this process's own, and closes the descriptor.
bool control_join(int descriptor, int slot, struct error *error);
// If this process has no control memory yet, makes one in which it is the only rank.
bool control_ensure(struct error *error);

// Takes memory off the front of the arena, and returns its offset. It must be called before any
// rank has started. Returns 0 if that would leave too little for gates.
uint64_t control_reserve(size_t bytes);

// Makes a new control memory in which this process is the only rank. The old memory stays mapped,
// because a thread may be asleep on it.
bool control_become_singleton(struct error *error);

// To sleep without missing a wake-up, call this, then check the awaited condition, and then pass
// the result to control_sleep.
uint32_t control_prepare_sleep(void);
// Returns on a wake-up, on a signal, at `deadline`, or for no reason.
void control_sleep(uint32_t generation, uint64_t deadline);
// The slow half of control_wake, which makes the system call.
void control_futex_wake(struct futex_word *futex, uint32_t ranks);
void control_wake_all(void);
// Wakes this rank's own threads.
void control_wake_self(void);

// Wakes the ranks in the mask `ranks` that sleep on one futex word. The caller must put a full
// fence between the change that those ranks wait for and this call.
static inline void control_wake(int futex_index, uint32_t ranks) {
  struct futex_word *futex = &control.shared->futexes[futex_index];
  ranks &= atomic_load_explicit(&futex->sleepers, memory_order_relaxed);
  if (ranks) {
    control_futex_wake(futex, ranks);
  }
}
