// The gate, as one member sees it: publish a line, wait for the other members' lines, and compare
// the calls in them. A group has one for its collectives, and one for each sender and receiver.
#pragma once

#include "control/gate_area.h"

enum progress { PROGRESS_NONE, PROGRESS_SOME, PROGRESS_DONE };

struct gate {
  // Set by the owner.
  uint64_t key;
  int size;
  int member;
  const int *local_ranks;
  size_t buffer_bytes;
  bool is_multi_node; // some members are on other nodes
  uint64_t sequence;  // the number of the call in progress, from 1
  struct call call;   // ...and its record
  bool skips_gone;    // passes without the members that have ended

  struct gate_area *area; // NULL until attached
  struct gate_slot *slots;
  char *buffers;
  uint32_t bells_used;                   // a bit for each of...
  uint32_t futexes[CONTROL_FUTEX_WORDS]; // ...the masks of the members on each bell

  uint32_t sync_seq; // the latest synchronisation that we have reached
  bool waiting;      // ...and not passed
  bool comparing, differs;
  int arrived;           // the members before this one have reached it
  uint32_t flags;        // the union of their flags
  uint32_t notified_seq; // the latest synchronisation of which we have told the supervisor

  // A backend is at work between two synchronisations, and nobody will ring when it is through.
  bool busy;
  // What the libraries for the host's and the device's data keep until we detach.
  struct gate_extra {
    void *state;
    void (*close)(void *state);
  } host, device;

  struct failure *failure; // once set, the gate is of no more use
};

// There may be a channel for each pair of ranks, so its whole area is kept to one page.
#define GATE_CHANNEL_BUFFER_BYTES ((size_t)512)

// Every member may read every buffer, so they shrink as the group grows.
static inline size_t gate_buffer_bytes(int size) {
  return 8 * KIB / (size_t)size / CACHE_LINE * CACHE_LINE;
}

// Across nodes, objects pass through the buffers in rounds, each of which costs a round trip.
static inline size_t gate_spanning_buffer_bytes(int size) {
  return size_max(240 * KIB / size_max((size_t)size, 16) / CACHE_LINE, 4) * CACHE_LINE;
}

// Finds the shared area. False if that must be tried again, or if the gate has failed.
bool gate_attach(struct gate *gate);
// Leaves for good, and clears all that the owner did not set.
void gate_detach(struct gate *gate, enum gate_leave_reason leave_reason);

// Where we put data for the next synchronisation, and where a member put it for the latest.
static inline char *gate_next_payload(const struct gate *gate) {
  return gate->slots[gate->member].lines[~gate->sync_seq & 1].payload;
}
static inline char *gate_next_buffer(const struct gate *gate) {
  return gate->buffers + (2 * (size_t)gate->member + (~gate->sync_seq & 1)) * gate->buffer_bytes;
}
static inline const struct gate_line *gate_line(const struct gate *gate, int member) {
  return &gate->slots[member].lines[gate->sync_seq & 1];
}
static inline const char *gate_buffer(const struct gate *gate, int member) {
  return gate->buffers + (2 * (size_t)member + (gate->sync_seq & 1)) * gate->buffer_bytes;
}

static inline struct rank_slot *gate_rank(const struct gate *gate, int member) {
  return &control.shared->ranks[gate->local_ranks[member]];
}

static inline bool gate_is_to_self(const struct gate *gate) {
  return gate->size == 2 && gate->local_ranks[0] == gate->local_ranks[1];
}

// A full fence must follow the change that they wait for.
static inline void gate_wake_members(const struct gate *gate) {
  for (uint32_t used = gate->bells_used; used; used &= used - 1) {
    int futex = __builtin_ctz(used);
    control_wake(futex, gate->futexes[futex]);
  }
}

// Starts taking a line of ours back from the caches of its readers.
static inline void gate_claim(const void *line) {
#if defined(__x86_64__) // the builtin needs a newer baseline for this; older CPUs ignore it
  __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
  __builtin_prefetch(line, 1);
#endif
}

// Reaches the next synchronisation. A call's first one gives its record, and later ones NULL.
void gate_publish(struct gate *gate, uint32_t flags, const struct call *call);
// Lets the other nodes know that we have arrived, even though others on this node have not.
void gate_note_slow(struct gate *gate);
// True once every member has arrived with the same call, and the gate has not failed. What the
// members published can then be read, until we publish again.
bool gate_poll(struct gate *gate);

// A failure of the call in progress, to be filled in and given to gate_fail.
struct failure *gate_new_failure(const struct gate *gate, enum failure_kind kind);
// Fails the gate for every member. If somebody was first, gate->failure becomes theirs.
void gate_fail(struct gate *gate, struct failure *failure);
// Fails it, with this rank as the culprit.
void gate_fail_here(struct gate *gate, enum failure_kind kind, const char *detail);
// The same for a backend's error, unless that turns out to follow from a member's death.
void gate_fail_unless_died(struct gate *gate, const char *detail);
// Takes over a failure that somebody else has posted, and tells whether there is one.
bool gate_has_failed(struct gate *gate);
