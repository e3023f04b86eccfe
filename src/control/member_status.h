// Whether a member has arrived at a synchronisation, or why it has not.
#pragma once

#include "base/clock.h"
#include "control/gate_area.h"

// A link that has been silent for less time may only be delaying its acknowledgements.
#define LINK_LEAST_SILENCE (300 * CLOCK_MILLISECOND)

// A later value is more serious. A failure reports only the members with the most serious value.
enum member_status {
  MEMBER_ARRIVED,
  MEMBER_LATE,
  MEMBER_FREED,
  MEMBER_RESET,
  MEMBER_EXITED,
  MEMBER_FAILED
};

static inline enum member_status member_status_of_absent(int state, int leave_reason,
                                                         bool skips_ended) {
  if (state != RANK_RUNNING && skips_ended) {
    return MEMBER_ARRIVED;
  }
  if (state != RANK_RUNNING) {
    return state == RANK_FAILED ? MEMBER_FAILED : MEMBER_EXITED;
  }
  if (leave_reason == GATE_FREED) {
    return MEMBER_FREED;
  }
  return leave_reason == GATE_RESET ? MEMBER_RESET : MEMBER_LATE;
}

// Gives a failure the kind and the detail that follow from the status of its culprits.
static inline void member_status_explain(enum member_status status, struct failure *failure) {
  static const struct {
    enum failure_kind kind;
    const char *detail;
  } failures[] = {
      [MEMBER_LATE] = {FAILURE_TIMEOUT, ""},
      [MEMBER_FREED] = {FAILURE_PEER_EXITED, "freed the group"},
      [MEMBER_RESET] = {FAILURE_MISMATCH, "a member reset the group in place of making this call"},
      [MEMBER_EXITED] = {FAILURE_PEER_EXITED, ""},
      [MEMBER_FAILED] = {FAILURE_PEER_FAILED, ""},
  };
  failure->kind = failures[status].kind;
  error_set(&failure->detail, "%s", failures[status].detail);
}

// Until when a late rank keeps the default timeouts of the others paused. A guard does that, unless
// its rank has been stopped.
static inline uint64_t member_status_paused_until(const struct rank_slot *rank) {
  return atomic_load(&rank->stopped_since) ? 0 : atomic_load(&rank->guard_until);
}

// Blames the ranks at both ends of a link that has fallen silent, and names their hosts.
static inline void member_status_blame_link(struct failure *failure, const struct rank_slot *first,
                                            const struct rank_slot *second) {
  const struct rank_slot *ends[] = {first, second};
  for (int i = 0; i < 2; i++) {
    failure_blame(failure, ends[i]->rank);
    failure_add(failure, FAILURE_ORIGINS, ends[i]->rank);
  }
  bool is_in_order = first->rank < second->rank;
  error_set(&failure->detail, "the link between %.64s and %.64s is cut", ends[!is_in_order]->host,
            ends[is_in_order]->host);
}
