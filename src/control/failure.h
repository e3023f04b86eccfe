// The record of a failed collective. It is one block without pointers, so that ranks can share it
// by copying.
#pragma once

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
  uint64_t sequence;   // which call of the gate failed, from 1
  struct call call;    // the call of the member that posted the failure
  double seconds;      // the timeout that ran out
  struct error detail; // empty if the kind says everything
  // What each member called, valid if `has_calls`. After this array comes one bit set of world
  // ranks for each enum failure_set.
  struct call calls[];
};

const char *failure_kind_name(enum failure_kind kind);

size_t failure_bytes(int members, int world_size);
// The caller frees the result of either function with free().
struct failure *failure_new(enum failure_kind kind, int members, int world_size);
struct failure *failure_copy(const struct failure *failure);

// Returns whether `bytes` bytes from another node are a well-formed failure of a gate with this
// many members. `failure` must be aligned.
bool failure_is_valid(const struct failure *failure, size_t bytes, int members, int world_size);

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
