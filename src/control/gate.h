// A gate, as one of its members sees it.
//
// At a synchronisation, each member publishes its line and waits for the lines of the other
// members. The first synchronisation of a call also compares the call records in those lines. A
// group has one gate for its collectives, and one for each channel, which is a pair of a sender and
// a receiver.
//
// With `--checks behind`, a call that uses a library may be unchecked: it skips the
// synchronisations before and after the library's work, and the checker compares it later, from the
// call log. The gate still counts those synchronisations, so that it is known how far each member
// has come.
#pragma once

#include "control/gate_area.h"

enum progress { PROGRESS_NONE, PROGRESS_SOME, PROGRESS_DONE };

// What a channel keeps from one generation to the next. See gate_channel.c.
struct gate_channel {
  uint64_t key; // that of its first generation
  uint64_t generation;
  // On one node.
  bool has_posted_failure;
  struct gate_area *unread; // a generation that we have failed, and the other end may not have left
  uint64_t repeats;         // how many of the next generations the other end has failed already
  struct failure *repeated;
  // Between nodes.
  struct mailbox *mailbox;
  char *buffers;
  uint32_t sent_seq; // the latest synchronisation for which we have sent our line
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): only tests make arrays of gates
struct gate {
  // The code that holds the gate sets these fields.
  uint64_t key;
  int size;
  int member;              // our index among the members
  const int *member_slots; // each member's slot in the control memory
  size_t buffer_bytes;
  const char *group_name;
  bool is_multi_node; // some members are on other nodes
  bool is_channel;
  uint64_t sequence;   // the number of the call in progress, from 1
  struct call call;    // the record of the call in progress
  bool skips_ended;    // the call in progress does not wait for members that have ended
  uint32_t log_stream; // the id of the gate's calls in the call log; 0 unless checks are behind

  struct gate_area *area;              // NULL until attached
  const struct control_block *control; // the control memory in which it was last attached
  struct gate_line_pair *line_pairs;
  char *buffers;
  uint32_t futex_words_used;                 // a bit for each entry of futexes that is not 0
  uint32_t futex_masks[CONTROL_FUTEX_WORDS]; // for each futex word, the members that sleep on it

  uint32_t sync_seq; // the number of the latest synchronisation that we have reached
  bool waiting;      // we have not passed that synchronisation yet
  bool comparing;    // that synchronisation compares the members' calls
  bool differs;      // a member's call differs from ours
  int arrived;       // all members below this index have reached that synchronisation
  uint32_t flags;    // the union of the flags that those members published

  struct gate_exchange *exchange; // only for a group on several nodes
  struct gate_channel channel;

  // A backend is working between two synchronisations.
  bool busy;
  bool is_unchecked;                  // it has skipped both, so other members may not have come yet
  bool has_skipped;                   // we have skipped a synchronisation since our latest line
  uint64_t error_noted_at;            // see gate_note_error
  struct blocking_call *offered_call; // see backend/blocking_call.h
  // The state that the CPU's library and the device's library keep for this gate. gate_detach
  // closes it.
  struct gate_library_state {
    void *state;
    void (*close)(void *state);
  } cpu_library, device;

  struct failure *failure; // once this is set, no later call can pass the gate
};

// There may be a channel for each pair of ranks, so a channel's whole area is kept to one page.
#define GATE_CHANNEL_BUFFER_BYTES ((size_t)512)

// Every member may read every buffer, so the buffers shrink as the group grows.
static inline size_t gate_buffer_bytes(int size) {
  return 8 * KIB / (size_t)size / CACHE_LINE * CACHE_LINE;
}

// The buffers of a gate on several nodes are larger, because small inputs and objects pass
// through them in rounds, and each round costs a round trip on the network.
static inline size_t gate_multi_node_buffer_bytes(int size) {
  return size_max(240 * KIB / size_max((size_t)size, 16) / CACHE_LINE, 4) * CACHE_LINE;
}

// Finds or makes the shared area. Returns false if the gate has failed, or if the table of gates
// was locked and the caller must try again.
bool gate_attach(struct gate *gate);
// Leaves the shared area for good. Clears all fields but those that gate_attach needs.
void gate_detach(struct gate *gate, enum gate_leave_reason leave_reason);

// Leaves the failed generation of a channel for the next one.
void gate_renew_channel(struct gate *gate);

// gate_next_payload and gate_next_buffer return where we write data for the next synchronisation.
// gate_line and gate_buffer return what a member wrote for the latest one.
static inline char *gate_next_payload(const struct gate *gate) {
  return gate->line_pairs[gate->member].lines[~gate->sync_seq & 1].payload;
}
static inline char *gate_next_buffer(const struct gate *gate) {
  return gate->buffers + (2 * (size_t)gate->member + (~gate->sync_seq & 1)) * gate->buffer_bytes;
}
static inline const struct gate_line *gate_line(const struct gate *gate, int member) {
  return &gate->line_pairs[member].lines[gate->sync_seq & 1];
}
static inline const char *gate_buffer(const struct gate *gate, int member) {
  return gate->buffers + (2 * (size_t)member + (gate->sync_seq & 1)) * gate->buffer_bytes;
}

static inline struct rank_slot *gate_rank(const struct gate *gate, int member) {
  return &control.shared->ranks[gate->member_slots[member]];
}

// Whether a CPU library is at work for the gate. Its thread wakes us when it has finished.
static inline bool gate_awaits_cpu_library(const struct gate *gate) {
  return gate->busy && !gate->device.state;
}

// The synchronisation that the other members must come to before our wait can end.
static inline uint32_t gate_awaited_seq(const struct gate *gate) {
  return gate->sync_seq + (gate->busy && !gate->is_unchecked);
}

static inline void gate_note_stage(const struct gate *gate, enum gate_stage stage) {
  atomic_store_explicit(&gate_area_members(gate->area)[gate->member].progress,
                        gate->sequence * GATE_STAGES + stage, memory_order_relaxed);
}

static inline bool gate_is_to_self(const struct gate *gate) {
  return gate->size == 2 && gate->member_slots[0] == gate->member_slots[1];
}

// The caller must put a full fence between the change that the members wait for and this call.
static inline void gate_wake_members(const struct gate *gate) {
  for (uint32_t used = gate->futex_words_used; used; used &= used - 1) {
    int futex = __builtin_ctz(used);
    control_wake(futex, gate->futex_masks[futex]);
  }
}

// Prefetches one of our cache lines for writing, which takes it out of the caches of its readers.
static inline void gate_prefetch_for_write(const void *line) {
#if defined(__x86_64__)
  // The builtin emits this instruction only for a newer baseline. Older CPUs ignore it.
  __asm__("prefetchw %0" : : "m"(*(const char *)line));
#else
  __builtin_prefetch(line, 1);
#endif
}

// Arrives at the next synchronisation. `call` is the record for the first synchronisation of a
// call, and NULL for its later ones.
void gate_publish(struct gate *gate, uint32_t flags, const struct call *call);
// Returns true once every member has arrived with the same call, and the gate has not failed. What
// the members published can then be read, until we publish again.
bool gate_poll(struct gate *gate);

// Whether the call in progress may be unchecked. One call in every GATE_CHECK_INTERVAL may not.
// That limits how far a member can run ahead, and how old a line can be.
#define GATE_CHECK_INTERVAL 65536
static inline bool gate_may_skip(const struct gate *gate) {
  return gate->log_stream && gate->sequence % GATE_CHECK_INTERVAL != 0;
}
// Begins an unchecked call, which passes both its synchronisations without a line or a wait.
void gate_skip(struct gate *gate);
// Tells the other members that our part of that call has ended.
void gate_finish_unchecked(struct gate *gate);

// A view is a second handle on an attached gate. Through it a member watches an unchecked call that
// is still running on its device, while the gate itself goes on to later calls.
void gate_open_view(struct gate *view, const struct gate *gate);
void gate_watch_call(struct gate *view, uint64_t sequence, uint32_t sync_seq,
                     const struct call *call);
void gate_close_view(struct gate *view);

// Makes a failure of the call in progress, for the caller to fill in and pass to gate_fail.
struct failure *gate_new_failure(const struct gate *gate, enum failure_kind kind);
// Fails the gate for every member, and takes ownership of `failure`. If another member has failed
// the gate first, gate->failure becomes a copy of that earlier failure.
//
// An end of a channel that is waiting may be too late: the synchronisation has then passed for both
// ends, and the gate does not fail.
void gate_fail(struct gate *gate, struct failure *failure);
// Fails the gate, with this rank as the culprit.
void gate_fail_here(struct gate *gate, enum failure_kind kind, const char *detail);
// Fails the gate for a backend's error. The culprit is this rank, unless a member turns out to have
// died.
void gate_fail_unless_died(struct gate *gate, const char *detail);
// The same, for a caller that is polled and notes the error each time. If the error is one that
// another member's end would cause, or if members may have finished the call already, this first
// leaves the watchdog some time to find a better cause.
void gate_note_error(struct gate *gate, const char *detail, bool suspects_peer);
// Waits briefly until the failure in the area is complete, and returns a copy.
struct failure *gate_read_posted_failure(const struct gate *gate);
// Returns whether the gate has failed. If somebody else has posted a failure that applies to our
// call, first copies that failure to gate->failure.
bool gate_has_failed(struct gate *gate);
