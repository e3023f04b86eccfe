// The control memory that a job's ranks on one node share with their supervisor: each rank's state
// and place, the bells that waiting ranks sleep on, and the arena that gates are cut from.
//
// It has an entry for every rank of the world. The node's own come first, so an index into them is
// called a local rank. Those from `size` on are mirrors, which the supervisor keeps up to date.
#pragma once

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "control/call.h"
#include "control/stack_snapshot.h"

#define NODE_RANK_LIMIT 1024
#define CONTROL_FUTEX_WORDS (NODE_RANK_LIMIT / 32)
#define CONTROL_GROUP_NAME_BYTES 48
// Neighbouring cache lines are fetched in pairs, so what two cores write is kept this far apart.
#define CONTROL_SPACING 128

enum rank_state { RANK_RUNNING, RANK_EXITED, RANK_FAILED };

// A rank's latest call. It outlives the rank, however that ends.
struct last_call {
  uint64_t calls; // how many it has begun
  struct call call;
  bool receiving;
  bool inside;                    // the call has been slow, or has failed, and has not succeeded
  _Atomic uint64_t waiting_since; // when the call turned slow; 0 once it has ended
  // Looking a line up would double the time of a fast call. So it is done for calls that are slow
  // or fail, and for as many others as the supervisor allows in each of its ticks.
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

// Where a rank's script is blocked, for the wait graph.
struct wait_state {
  _Atomic uint64_t version; // odd while blocked; changes whenever any of its work moves
  _Atomic uint64_t passes;  // how often it has tried all its work and moved nothing
  uint64_t gate;            // an offset in the control memory
  uint64_t sequence;
  struct call call;
  uint32_t sync_seq;
};

// A rank's latest wait that timed out.
struct last_timeout {
  _Atomic uint64_t since, until;
  _Atomic int origin; // a world rank; the first, if there were several
};

struct rank_slot {
  // Read by peers, and seldom written.
  alignas(CONTROL_SPACING) _Atomic int state;
  int rank; // in the world
  int node;
  int pid;
  int heap_descriptor;
  _Atomic uint64_t stopped_since; // by a signal like SIGSTOP; or 0
  _Atomic uint64_t guard_until;   // CLOCK_NEVER while it runs or waits for a guard
  struct last_timeout last_timeout;

  alignas(CONTROL_SPACING) _Atomic uint64_t launch_lock; // see backend/launch_order.h

  alignas(CONTROL_SPACING) struct wait_state wait_state;
  struct last_call last_call;
};

// One for every 32 ranks, so that one system call wakes any set of them.
struct futex_word {
  alignas(CONTROL_SPACING) _Atomic uint32_t generation;
  _Atomic uint32_t sleepers; // a bit for each rank
};

struct gate_table {
  pthread_mutex_t lock; // robust
  uint64_t untouched;   // the offset from which the arena is unused
  uint64_t freed[32];   // lists of areas, by the logarithm of their size
  uint64_t buckets[1024];
};

struct control_block {
  size_t bytes;
  int size;
  int world_size;
  int node_count;
  char address[64]; // at which the other nodes reach this one
  int supervisor_pid;
  int doorbell;    // the supervisor's descriptor of the pipe that control_tell_supervisor writes to
  bool crowded;    // ranks outnumber usable cores, so spinning only steals time
  bool supervised; // somebody else searches for deadlocks
  uint64_t grace;  // how long a failed collective may take to abort
  _Atomic uint64_t paused_until; // CLOCK_NEVER while the job is suspended
  uint64_t trace_rings;          // an offset, or 0; see control/trace.h
  struct futex_word futexes[CONTROL_FUTEX_WORDS];
  struct gate_table gates;
  struct rank_slot
      ranks[]; // followed by our own ranks' whereabouts, and by control_find_slot's table
};

// This process's view. `self` is NULL in the supervisor.
extern struct control_view {
  struct control_block *shared;
  struct rank_slot *self;
  int slot;
} control;

static inline struct stack_snapshot *control_stack_snapshot(int slot) {
  return (struct stack_snapshot *)&control.shared->ranks[control.shared->world_size] + slot;
}

static inline bool control_is_local(int slot) { return slot < control.shared->size; }

// The local rank of a world rank, or of its mirror; -1 if the world has no such rank.
static inline int control_find_slot(long long world_rank) {
  const int *table = (const int *)control_stack_snapshot(control.shared->size);
  return world_rank >= 0 && world_rank < control.shared->world_size ? table[world_rank] : -1;
}

struct control_layout {
  int world_size;
  const int *nodes; // of each rank; NULL puts them all on node 0
  int own;          // no rank need be on it
  int usable_cores;
};

// Makes and maps the memory, and returns its descriptor, or -1.
int control_create(const struct control_layout *layout, struct error *error);
// Maps the memory as one of its ranks, and closes the descriptor.
bool control_join(int descriptor, int slot, struct error *error);
// Unless this process has joined a node, makes it the only rank of a new one.
bool control_ensure(struct error *error);

// Makes this process the only rank of a new node. The old memory stays mapped, for a thread that
// may be asleep on it.
bool control_leave(struct error *error);

// Tells the supervisor that the gate with this key has news for other nodes.
void control_tell_supervisor(uint64_t key);

// To sleep without missing a wake-up: take a ticket, check the condition, then sleep on the ticket.
uint32_t control_prepare_sleep(void);
// Returns on a wake-up, on a signal, at `deadline`, or for no reason.
void control_sleep(uint32_t generation, uint64_t deadline);
void control_futex_wake(struct futex_word *futex, uint32_t ranks);
void control_wake_all(void);
// Wakes this rank's own threads.
void control_wake_self(void);

// Wakes those of a bell's `ranks` that sleep. A full fence must follow the change they wait for.
static inline void control_wake(int futex_index, uint32_t ranks) {
  struct futex_word *futex = &control.shared->futexes[futex_index];
  ranks &= atomic_load_explicit(&futex->sleepers, memory_order_relaxed);
  if (ranks) {
    control_futex_wake(futex, ranks);
  }
}
