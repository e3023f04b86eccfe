// The shared part of a gate, and the table in which its members find it by key.
#pragma once

#include "control/control.h"
#include "control/failure.h"

#define GATE_LINE_PAYLOAD 32
// In a gate on several nodes, the bits of a line's flags from this one up hold the number of data
// bytes that travel to the other nodes with the line. Those bytes are in the line's payload if they
// fit there, and otherwise in the member's buffer.
#define GATE_CARRIED_SHIFT 8

// Everything that a member publishes at one synchronisation. It is one cache line, which only that
// member writes.
struct gate_line {
  alignas(CONTROL_SPACING) _Atomic uint32_t sync_seq; // which synchronisation this is; written last
  uint32_t flags;                                     // defined by the backend
  struct call call;
  alignas(8) char payload[GATE_LINE_PAYLOAD];
};
_Static_assert(offsetof(struct gate_line, payload) + GATE_LINE_PAYLOAD == CACHE_LINE,
               "a gate line is one cache line");

// Members publish lines that are at most one synchronisation apart, so two lines used in turn are
// enough.
struct gate_line_pair {
  struct gate_line lines[2];
};

// Why a member has left a gate. GATE_DROPPED means that Lua's collector took its group, and such a
// member counts only as late. So no failure depends on when the collector runs, and the other
// members hear of the error or the exit that made the group garbage.
enum gate_leave_reason {
  GATE_PRESENT,
  GATE_DROPPED,
  GATE_FREED,
  GATE_RESET,
  GATE_LEAVE_REASON_COUNT
};

// How far a member has come with a call on a device. If the call times out after all members have
// begun it, those that have come least far are blamed.
enum gate_stage {
  GATE_UNKNOWN,
  GATE_CONNECTING,         // inside the library
  GATE_CONNECTING_POLLING, // the library answers, and says that it is waiting
  GATE_LAUNCHING,
  GATE_LAUNCHING_POLLING,
  GATE_LAUNCHED, // its device has not finished the work that comes before the call
  GATE_RUNNING,
  GATE_STAGES
};

static inline enum gate_stage gate_stage_of(uint64_t progress, uint64_t sequence) {
  uint64_t first = sequence * GATE_STAGES;
  return (enum gate_stage)size_min(progress - size_min(progress, first), GATE_RUNNING);
}

#define GATE_HAS_SKIPPED (UINT64_C(1) << 32)

struct gate_member {
  int slot;
  _Atomic int leave_reason;
  // The synchronisation that the member has skipped last, with GATE_HAS_SKIPPED. It is 0 if the
  // member has published a line since. See gate_skip.
  _Atomic uint64_t skipped;
  _Atomic uint64_t finished; // the number of its latest unchecked call that has ended
  _Atomic uint64_t progress; // the number of its latest call on a device, and an enum gate_stage
};

// The header of an area. After it come a gate_line_pair for each member, a gate_member for each
// member, room for one failure, and the buffers.
struct gate_area {
  alignas(CONTROL_SPACING) _Atomic uint64_t failed_at; // the first call that fails; 0 while healthy
  _Atomic bool failure_written;                        // the failure after the members is complete
  _Atomic int released;                                // how many holders have released the area
  int size;                                            // the number of members
  int size_class;                                      // the area takes 2^size_class bytes
  // The members on this node hold the area. So does the supervisor, for a group on several nodes.
  int holders;
  bool is_multi_node; // some members are on other nodes
  bool is_channel;
  uint32_t buffer_bytes;
  uint64_t key;
  uint64_t next; // the offset of the next area in the same bucket or free list

  // Only for a channel on one node. See gate_channel.c.
  alignas(CONTROL_SPACING) _Atomic uint64_t decided;
  _Atomic uint64_t repeats;

  // Only for a large group on one node: how far its members have got in reading the lines of the
  // latest two synchronisations. See gate.c.
  _Atomic uint64_t scans[2];

  // Only for a group on several nodes. See gate_exchange.h.
  _Atomic uint32_t exchanged_seq; // the latest synchronisation for which the area has all lines
  _Atomic uint64_t declined_at, ask_again_at; // the judge's latest refusal of a timeout
  // What the supervisor has told the judge. Only the supervisor uses these.
  uint64_t reported_failure; // the value of `failed_at`
  uint32_t reported_wait;    // the synchronisation of the latest slow wait
  int reported_leaves;       // how many members have left
};

static inline struct gate_area *gate_area_at(uint64_t offset) {
  return (struct gate_area *)((char *)control.shared + offset);
}

static inline uint64_t gate_area_offset(const struct gate_area *area) {
  return (uint64_t)((const char *)area - (const char *)control.shared);
}

static inline struct gate_line_pair *gate_area_line_pairs(struct gate_area *area) {
  return (struct gate_line_pair *)(area + 1);
}

static inline struct gate_member *gate_area_members(struct gate_area *area) {
  return (struct gate_member *)(gate_area_line_pairs(area) + area->size);
}

static inline struct failure *gate_area_failure(struct gate_area *area) {
  return (struct failure *)(gate_area_members(area) + area->size);
}

// Returns whether `member` has reached the synchronisation `sync_seq`. The caller must have reached
// it.
static inline bool gate_area_reached(struct gate_area *area, int member, uint32_t sync_seq) {
  const struct gate_line *line = &gate_area_line_pairs(area)[member].lines[sync_seq & 1];
  return atomic_load_explicit(&line->sync_seq, memory_order_acquire) == sync_seq;
}

// Whether one synchronisation is the other or a later one. Their numbers wrap around.
static inline bool gate_seq_reaches(uint32_t sync_seq, uint32_t other) {
  return (int32_t)(sync_seq - other) >= 0;
}

// The latest synchronisation that a member has reached or skipped.
static inline uint32_t gate_area_latest(struct gate_area *area, int member) {
  uint64_t skipped = atomic_load(&gate_area_members(area)[member].skipped);
  const struct gate_line *lines = gate_area_line_pairs(area)[member].lines;
  uint32_t even = atomic_load(&lines[0].sync_seq);
  uint32_t odd = atomic_load(&lines[1].sync_seq);
  uint32_t latest = gate_seq_reaches(even, odd) ? even : odd;
  return skipped && gate_seq_reaches((uint32_t)skipped, latest) ? (uint32_t)skipped : latest;
}

// Whether a member has come as far as a synchronisation, which it or the caller may have skipped.
static inline bool gate_area_has_come_to(struct gate_area *area, int member, uint32_t sync_seq) {
  return gate_seq_reaches(gate_area_latest(area, member), sync_seq);
}

// Returns the area's buffers. Each member has two, for data that is too long for a line.
char *gate_area_buffers(struct gate_area *area);

// Nobody blocks on the table's lock, because a signal may have stopped its holder.
bool gate_area_try_lock(void);
// Tries the lock for as long as a running holder would need to release it.
bool gate_area_lock_briefly(void);
void gate_area_unlock(void);

// Returns the area with this key, or NULL. The caller must hold the lock.
struct gate_area *gate_area_find(uint64_t key);
// Finds or makes the area with this key, or returns NULL if the arena is full. `slots` has the slot
// of each member. The caller must hold the lock.
struct gate_area *gate_area_open(uint64_t key, const int *slots, int size, size_t buffer_bytes,
                                 bool is_channel);
// Releases one member's hold on the area, without waiting. The last release frees the area.
void gate_area_release(struct gate_area *area, int member, enum gate_leave_reason leave_reason);
// Releases the supervisor's hold on the area of a gate on several nodes.
void gate_area_release_hold(struct gate_area *area);

// Fails the gate from the call failure->sequence on. Returns false if the gate had failed already.
// Between nodes, that earlier failure then applies from this call on too, since a member that is
// still in this call may need us to pass its lines on. The caller must wake the members.
bool gate_area_fail(struct gate_area *area, const struct failure *failure);
