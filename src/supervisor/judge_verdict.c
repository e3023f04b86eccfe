// From where the members of a gate are, to whether a wait fails and who is blamed.
#include <stdlib.h>

#include "base/clock.h"
#include "control/deadlock.h"
#include "control/member_status.h"
#include "supervisor/judge_state.h"

// An exchange that all members have begun gets this long to finish, before it counts as stuck.
#define EXCHANGE_TIMEOUT CLOCK_SECOND
#define LEAST_DECLINE (100 * CLOCK_MILLISECOND)
#define ALL_HAVE_BEGUN "all members had begun the call"

static const struct judged_node *node_of(const struct judged_gate *gate, int member) {
  return &gate->nodes[gate->node_of_member[member]];
}

static bool is_leader(const struct judged_gate *gate, int member) {
  return *(const int *)node_of(gate, member)->members.data == member;
}

static bool has_exchanged(const struct judged_node *node, uint32_t sync_seq) {
  return node->is_known && gate_seq_reaches(node->exchanged_seq, sync_seq);
}

bool verdict_has_reached(const struct judged_gate *gate, int member, uint32_t sync_seq) {
  return gate_seq_reaches(gate->states[member].sync_seq, sync_seq);
}

// Only for a wait in an unchecked call.
static bool is_unfinished(const struct judged_gate *gate, int member,
                          const struct gate_wait *wait) {
  return gate->states[member].finished < wait->sequence;
}

// A leader has done its part only once it has finished the exchange. Even then, its death may have
// lost what it had sent.
static enum member_status status_of(const struct judged_gate *gate, const struct judged_wait *wait,
                                    int member, uint64_t now) {
  const struct member_state *state = &gate->states[member];
  uint32_t sync_seq = wait->wait.sync_seq;
  if (!node_of(gate, member)->is_known) {
    return MEMBER_LATE;
  }
  enum member_status if_absent =
      member_status_of_absent(state->state, state->leave_reason, wait->wait.skips_ended);
  if (!verdict_has_reached(gate, member, sync_seq)) {
    return if_absent;
  }
  if (wait->wait.is_unchecked) {
    bool has_gone = if_absent != MEMBER_LATE && is_unfinished(gate, member, &wait->wait);
    return has_gone ? if_absent : MEMBER_ARRIVED;
  }
  if (!is_leader(gate, member) || wait->wait.skips_ended || if_absent == MEMBER_LATE) {
    return MEMBER_ARRIVED;
  }
  bool has_lost_lines = if_absent == MEMBER_FAILED && wait->leader_lost_at &&
                        now - wait->leader_lost_at >= EXCHANGE_TIMEOUT;
  return has_exchanged(node_of(gate, member), sync_seq) && !has_lost_lines ? MEMBER_ARRIVED
                                                                           : if_absent;
}

static struct failure *new_failure(const struct judged_gate *gate, const struct judged_wait *wait,
                                   enum member_status status) {
  struct failure *failure = failure_new(FAILURE_TIMEOUT, gate->size, control.shared->world_size);
  member_status_explain(status, failure);
  failure->sequence = wait->wait.sequence;
  failure->call = wait->wait.call;
  failure->seconds = (double)wait->wait.timeout / 1e9;
  return failure;
}

static bool is_silent(const struct judged_gate *gate, int member, const struct gate_wait *wait) {
  return !node_of(gate, member)->is_known;
}

static bool is_stopped(const struct judged_gate *gate, int member, const struct gate_wait *wait) {
  return gate->states[member].is_stopped && gate->states[member].state == RANK_RUNNING;
}

static bool is_stuck_leader(const struct judged_gate *gate, int member,
                            const struct gate_wait *wait) {
  return is_leader(gate, member) && !has_exchanged(node_of(gate, member), wait->sync_seq);
}

// Blames the members that pass the test, as culprits and origins. Returns whether there are any.
static bool
blame_all(const struct judged_gate *gate, struct failure *timeout, const struct gate_wait *wait,
          bool (*is_guilty)(const struct judged_gate *, int, const struct gate_wait *)) {
  bool found = false;
  for (int member = 0; member < gate->size; member++) {
    if (is_guilty(gate, member, wait)) {
      failure_blame(timeout, gate->ranks[member]);
      failure_add(timeout, FAILURE_ORIGINS, gate->ranks[member]);
      found = true;
    }
  }
  return found;
}

// Blames those members of a call on a device that have come least far. Returns false if all have
// come equally far.
static bool blame_least_stage(const struct judged_gate *gate, struct failure *timeout,
                              const struct gate_wait *wait) {
  unsigned stages = 0; // a bit for each
  for (int member = 0; member < gate->size; member++) {
    stages |= 1U << gate_stage_of(gate->states[member].progress, wait->sequence);
  }
  enum gate_stage least = (enum gate_stage)__builtin_ctz(stages);
  bool are_some_behind = stages != 1U << least;
  for (int member = 0; are_some_behind && member < gate->size; member++) {
    if (gate_stage_of(gate->states[member].progress, wait->sequence) == least) {
      failure_blame(timeout, gate->ranks[member]);
      failure_add(timeout, FAILURE_ORIGINS, gate->ranks[member]);
    }
  }
  return are_some_behind;
}

// A chain of waits also ends at a rank that waits inside a library or an exchange, where we cannot
// see for whom. So if any ranks are stopped, they take the place of such origins.
static void add_origins(const struct judged_gate *gate, struct failure *timeout) {
  bool *is_waiting = memory_zeroed((size_t)timeout->world_size, sizeof *is_waiting);
  for (int member = 0; member < gate->size; member++) {
    is_waiting[gate->ranks[member]] = gate->states[member].is_waiting;
  }
  bool has_looked = false;
  bool has_stopped = false;
  for (size_t i = 0; i < gate->origins.length / sizeof(int); i++) {
    int origin = ((const int *)gate->origins.data)[i];
    if (is_waiting[origin] && !has_looked) {
      has_looked = true;
      has_stopped = deadlock_add_stopped_origins(timeout);
    }
    if (!is_waiting[origin] || !has_stopped) {
      failure_add(timeout, FAILURE_ORIGINS, origin);
    }
  }
  free(is_waiting);
}

static void blame_late(const struct judged_gate *gate, struct failure *timeout,
                       const struct gate_wait *wait) {
  for (int member = 0; member < gate->size; member++) {
    if (!verdict_has_reached(gate, member, wait->sync_seq)) {
      failure_blame(timeout, gate->ranks[member]);
    }
  }
  add_origins(gate, timeout);
  (void)blame_all(gate, timeout, wait, is_silent);
}

// Members that are inside a call together all wait for whatever has held one of them up.
static bool blame_obstacle(const struct judged_gate *gate, struct failure *timeout,
                           const struct gate_wait *wait) {
  if (blame_all(gate, timeout, wait, is_silent)) {
    error_set(&timeout->detail, "their node does not answer");
    return true;
  }
  if (blame_all(gate, timeout, wait, is_stopped)) {
    return true;
  }
  if (gate->cut_link.length > 0) {
    const int *ends = (const int *)gate->cut_link.data;
    member_status_blame_link(timeout, &control.shared->ranks[control_find_slot(ends[0])],
                             &control.shared->ranks[control_find_slot(ends[1])]);
  }
  return gate->cut_link.length > 0 ||
         ((wait->is_inside || wait->is_unchecked) && blame_least_stage(gate, timeout, wait));
}

// Whether a member is through with everything before the call of a wait.
static bool is_before(const struct judged_gate *gate, int member, const struct gate_wait *wait) {
  const struct member_state *state = &gate->states[member];
  return has_exchanged(node_of(gate, member), wait->sync_seq - 1 - wait->is_unchecked) ||
         (state->has_skipped && state->finished + 1 >= wait->sequence);
}

static struct verdict judge_timeout(const struct judged_gate *gate, const struct judged_wait *wait,
                                    uint64_t now) {
  uint64_t paused_for = CLOCK_NEVER;
  bool any_is_late = false;
  bool any_has_not_begun = false;
  for (int member = 0; member < gate->size; member++) {
    const struct judged_node *node = node_of(gate, member);
    if (node->is_known && status_of(gate, wait, member, now) == MEMBER_LATE) {
      any_is_late = true;
      any_has_not_begun |= !wait->wait.is_inside && is_before(gate, member, &wait->wait);
      paused_for = size_min(paused_for, gate->states[member].paused_for);
    } else if (node->is_known && gate->states[member].paused_for > 0) { // It has come from a guard.
      paused_for = size_min(paused_for, gate->states[member].paused_for);
    }
  }
  if (wait->wait.pauses && paused_for < wait->wait.timeout) {
    return (struct verdict){.decline_for =
                                size_max(wait->wait.timeout - paused_for, LEAST_DECLINE)};
  }
  struct failure *timeout = new_failure(gate, wait, MEMBER_LATE);
  if (!any_has_not_begun && blame_obstacle(gate, timeout, &wait->wait)) {
    return (struct verdict){VERDICT_FAIL, timeout};
  }
  if (any_is_late) {
    blame_late(gate, timeout, &wait->wait);
    error_set(&timeout->detail, "%s", wait->wait.is_inside ? ALL_HAVE_BEGUN : "");
  } else if (wait->wait.is_unchecked) {
    (void)blame_all(gate, timeout, &wait->wait, is_unfinished);
    error_set(&timeout->detail, ALL_HAVE_BEGUN);
  } else if (now - wait->overdue_since >= EXCHANGE_TIMEOUT) {
    (void)blame_all(gate, timeout, &wait->wait, is_stuck_leader);
  } else {
    free(timeout);
    return (struct verdict){.decline_for = LEAST_DECLINE};
  }
  return (struct verdict){VERDICT_FAIL, timeout};
}

// Whether the wait is over for all members. With `only_overdue`, it need only be over for those
// that may have asked for a verdict.
static bool is_over(const struct judged_gate *gate, const struct gate_wait *wait,
                    bool only_overdue) {
  for (int member = 0; member < gate->size; member++) {
    const struct judged_node *node = node_of(gate, member);
    bool has_passed = wait->is_unchecked ? !is_unfinished(gate, member, wait)
                                         : has_exchanged(node, wait->sync_seq);
    bool has_not_begun = wait->is_unchecked && !verdict_has_reached(gate, member, wait->sync_seq);
    if (!has_passed && (!only_overdue || (node->is_overdue && !has_not_begun))) {
      return false;
    }
  }
  return true;
}

struct verdict verdict_on(const struct judged_gate *gate, struct judged_wait *wait, uint64_t now) {
  if (is_over(gate, &wait->wait, false)) {
    return (struct verdict){VERDICT_COMPLETE};
  }
  enum member_status worst = MEMBER_ARRIVED;
  bool has_failed_leader = false;
  for (int member = 0; member < gate->size; member++) {
    worst = (enum member_status)size_max(worst, status_of(gate, wait, member, now));
    has_failed_leader |= is_leader(gate, member) && gate->states[member].state == RANK_FAILED;
  }
  if (worst > MEMBER_LATE) {
    struct failure *failure = new_failure(gate, wait, worst);
    for (int member = 0; member < gate->size; member++) {
      if (status_of(gate, wait, member, now) == worst) {
        failure_blame(failure, gate->ranks[member]);
      }
    }
    return (struct verdict){VERDICT_FAIL, failure};
  }
  if (worst == MEMBER_ARRIVED && wait->wait.skips_ended) {
    return (struct verdict){VERDICT_PASS};
  }
  struct verdict verdict = {.decline_for = LEAST_DECLINE};
  if (wait->wait.is_overdue && wait->is_asked && !is_over(gate, &wait->wait, true)) {
    verdict = judge_timeout(gate, wait, now);
  }
  verdict.looks_again = has_failed_leader && !wait->wait.skips_ended && !wait->wait.is_unchecked;
  if (verdict.looks_again && !wait->leader_lost_at) {
    wait->leader_lost_at = now;
  }
  return verdict;
}
