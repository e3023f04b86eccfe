// The shared part of a gate, and the table in which its members find it by key.
#pragma once

#include "control/control.h"
#include "control/failure.h"

#define GATE_LINE_PAYLOAD 32
// Where a gate spans nodes, a line's flags say from this bit on how many bytes travel with it: its
// payload, or its buffer if they are more.
#define GATE_CARRIED_SHIFT 8

// All that a member says at one synchronisation, in one cache line that only it writes.
struct gate_line {
  alignas(CONTROL_SPACING) _Atomic uint32_t sync_seq; // which synchronisation this is; written last
  uint32_t flags;                                     // the backend's
  struct call call;
  alignas(8) char payload[GATE_LINE_PAYLOAD];
};
_Static_assert(offsetof(struct gate_line, payload) + GATE_LINE_PAYLOAD == CACHE_LINE,
               "a gate line is one cache line");

// Members are at most one synchronisation apart, so two lines used in turn are enough.
struct gate_slot {
  struct gate_line lines[2];
};

// A member that has only dropped its group counts as late, so that no verdict depends on when the
// collector runs, and peers hear of the error or the exit that made the group garbage.
enum gate_leave_reason { GATE_PRESENT, GATE_DROPPED, GATE_FREED, GATE_RESET, GATE_DEPARTURES };

struct gate_member {
  int slot;
  _Atomic int leave_reason;
};

// Followed by the slots, the members, the failure and the buffers.
struct gate_area {
  alignas(CONTROL_SPACING) _Atomic uint64_t failed_at; // the first call that fails; 0 while healthy
  _Atomic bool failure_written;
  _Atomic int released; // by how many members
  int size;
  int size_class;
  bool is_multi_node;    // it has members on other nodes, and the supervisor holds it like one more
  struct mirror *mirror; // the supervisor's; see supervisor/mirror.c
  bool is_let_go;
  uint32_t buffer_bytes;
  uint64_t key;
  uint64_t next; // in its bucket, or among the freed
};

static inline struct gate_area *gate_area_at(uint64_t offset) {
  return (struct gate_area *)((char *)control.shared + offset);
}

static inline struct gate_slot *gate_area_slots(struct gate_area *area) {
  return (struct gate_slot *)(area + 1);
}

static inline struct gate_member *gate_area_members(struct gate_area *area) {
  return (struct gate_member *)(gate_area_slots(area) + area->size);
}

static inline struct failure *gate_area_failure(struct gate_area *area) {
  return (struct failure *)(gate_area_members(area) + area->size);
}

// Whether `member` has reached the synchronisation `stamp`, which the caller has reached.
static inline bool gate_area_reached(struct gate_area *area, int member, uint32_t sync_seq) {
  const struct gate_line *line = &gate_area_slots(area)[member].lines[sync_seq & 1];
  return atomic_load_explicit(&line->sync_seq, memory_order_acquire) == sync_seq;
}

// Two buffers for each member, for data that is too long for a line.
char *gate_area_buffers(struct gate_area *area);

// The table's lock is only ever tried, since its holder may have been stopped.
bool gate_area_try_lock(void);
// Tries for as long as a holder that runs would need.
bool gate_area_lock_briefly(void);
void gate_area_unlock(void);

// Finds the area, under the lock; or gives NULL.
struct gate_area *gate_area_find(uint64_t key);
// Visits every area, under the lock.
void gate_area_each(void (*visit)(struct gate_area *area));
// Finds or makes the area, under the lock. NULL if the arena is full.
struct gate_area *gate_area_open(uint64_t key, const int *local_ranks, int size,
                                 size_t buffer_bytes);
// The last member to release an area frees it. Never waits.
void gate_area_release(struct gate_area *area, int member, enum gate_leave_reason leave_reason);
// The supervisor's release of an area that spans nodes.
void gate_area_let_go(struct gate_area *area);

// Fails the gate from call failure->sequence on, unless it has failed already. Wakes nobody.
bool gate_area_fail(struct gate_area *area, const struct failure *failure);
