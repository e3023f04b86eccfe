// The facts of a failed collective. One flat block, so that ranks can share it by copying.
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
  int relayed_by; // the world rank that gave this call up because another failed so; or -1
  bool has_calls;
  uint64_t sequence;   // the call of its gate that failed, from 1
  struct call call;    // as the member that failed it made it
  double seconds;      // the timeout that ran out
  struct error detail; // empty where the kind says it all
  struct call calls[]; // what each member called, if has_calls; then the sets of world ranks
};

const char *failure_kind_name(enum failure_kind kind);

size_t failure_bytes(int members, int world_size);
// Both are freed with free().
struct failure *failure_new(enum failure_kind kind, int members, int world_size);
struct failure *failure_copy(const struct failure *failure);

// Whether bytes from another node are a failure of such a gate. They must be aligned.
bool failure_is_valid(const struct failure *failure, size_t bytes, int members, int world_size);

// The origins of a timeout are the ranks that its culprits wait for in turn, or else they
// themselves.
enum failure_set { FAILURE_CULPRITS, FAILURE_ORIGINS, FAILURE_SETS };

void failure_add(struct failure *failure, enum failure_set set, int world_rank);
bool failure_has(const struct failure *failure, enum failure_set set, int world_rank);

// Makes a new failure of the same kind tell of what happened to another call.
void failure_pass_on(struct failure *failure, const struct failure *cause, int relayed_by);

static inline void failure_blame(struct failure *failure, int world_rank) {
  failure_add(failure, FAILURE_CULPRITS, world_rank);
}
