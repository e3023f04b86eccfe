// The record of a failed collective. It is one block without pointers, so that ranks can share it
// by copying.
#pragma once

#include "base/frame.h"
#include "control/call.h"

#define FAILURE_KINDS(X)                                                                           \
  X(MISMATCH, mismatch)                                                                            \
  X(PEER_EXITED, peer_exited)                                                                      \
  X(PEER_FAILED, peer_failed)                                                                      \
  X(DEADLOCK, deadlock)                                                                            \
  X(TIMEOUT, timeout)                                                                              \
  X(BACKEND, backend)                                                                              \
  X(INTERRUPTED, interrupted)

enum failure_kind {
#define X(NAME, name) FAILURE_##NAME,
  FAILURE_KINDS(X)
#undef X
};

struct failure {
  enum failure_kind kind;
  int members, world_size;
  // The world rank that cancelled this call because another call of its own had this failure, or -1
  // if this call failed by itself.
  int relayed_by;
  bool has_calls;
  bool is_withdrawn; // a send or receive was cancelled before it matched, so the other end goes on
  uint64_t sequence; // which call of the gate failed, from 1
  struct call call;  // the call of the member that posted the failure
  double seconds;    // the timeout that ran out
  struct error detail; // empty if the kind says everything
  // One bit set of world ranks for each enum failure_set. After them comes failure_calls.
  uint64_t sets[];
};

// What each member called, valid if `has_calls`. Other failures travel without this array.
struct call *failure_calls(const struct failure *failure);

const char *failure_kind_name(enum failure_kind kind);

size_t failure_bytes(int members, int world_size);
// The caller frees the result of either function with free().
struct failure *failure_new(enum failure_kind kind, int members, int world_size);
struct failure *failure_copy(const struct failure *failure);

// A failure as the field of a message, and back. The caller frees the result of failure_read, which
// is NULL unless the field is a well-formed failure of a gate with this many members.
struct field failure_field(const struct failure *failure);
struct failure *failure_read(struct field field, int members, int world_size);

// Whether two failures differ in no more than the length of their timeouts.
bool failure_repeats(const struct failure *first, const struct failure *second);

// The culprits of a failure are the ranks that it blames. A timeout also has origins. Those are the
// ranks at the end of the chains of waits that start at its culprits. A culprit that waits for
// nobody is its own origin.
enum failure_set { FAILURE_CULPRITS, FAILURE_ORIGINS, FAILURE_SETS };

void failure_add(struct failure *failure, enum failure_set set, int world_rank);
bool failure_has(const struct failure *failure, enum failure_set set, int world_rank);

// Copies into `failure` the facts of `cause`, which is a failure of the same kind in another call.
void failure_relay(struct failure *failure, const struct failure *cause, int relayed_by);

static inline void failure_blame(struct failure *failure, int world_rank) {
  failure_add(failure, FAILURE_CULPRITS, world_rank);
}
