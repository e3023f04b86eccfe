// Fails a waiting call if a member will never arrive, or if its timeout has run out.
#include "core/watchdog.h"

#include <stdlib.h>

#include "base/clock.h"
#include "control/deadlock.h"

#define LONGEST_POLL_INTERVAL (5 * CLOCK_MILLISECOND)

// Whether a member has arrived, or why it has not. A later value is more serious. A failure reports
// only the members with the most serious value.
enum member_status { ARRIVED, LATE, FREED, RESET, EXITED, FAILED };

static enum member_status status_of(const struct gate *gate, int member) {
  if (!gate->waiting && !gate->busy) {
    return ARRIVED;
  }
  int state = atomic_load(&gate_rank(gate, member)->state);
  int leave_reason = atomic_load(&gate_area_members(gate->area)[member].leave_reason);
  // This must be read after the state and the reason, because a member may arrive and then leave.
  if (gate_area_reached(gate->area, member, gate->sync_seq + gate->busy)) {
    return ARRIVED;
  }
  if (state != RANK_RUNNING) {
    if (gate->skips_ended) {
      return ARRIVED;
    }
    return state == RANK_FAILED ? FAILED : EXITED;
  }
  if (leave_reason == GATE_FREED) {
    return FREED;
  }
  return leave_reason == GATE_RESET ? RESET : LATE;
}

// Fails the request's gate, and blames the members that have this status.
static void fail_for(struct request *request, enum member_status status) {
  static const struct {
    enum failure_kind kind;
    const char *detail;
  } failures[] = {
      [LATE] = {FAILURE_TIMEOUT, ""},
      [FREED] = {FAILURE_PEER_EXITED, "freed the group"},
      [RESET] = {FAILURE_MISMATCH, "a member reset the group in place of making this call"},
      [EXITED] = {FAILURE_PEER_EXITED, ""},
      [FAILED] = {FAILURE_PEER_FAILED, ""},
  };
  struct gate *gate = &request->queue->gate;
  struct failure *failure = gate_new_failure(gate, failures[status].kind);
  error_set(&failure->detail, "%s", failures[status].detail);
  failure->seconds = (double)request->timeout / 1e9;
  bool blamed = false;
  for (int member = gate->busy ? 0 : gate->arrived; member < gate->size; member++) {
    if (status_of(gate, member) == status) {
      failure_blame(failure, gate_rank(gate, member)->rank);
      blamed = true;
    }
  }
  if (status == LATE) {
    deadlock_add_origins(failure, request->waiting_since);
  }
  if (blamed || !gate->area) {
    gate_fail(gate, failure);
  } else { // no member has this status any more
    free(failure);
  }
}

uint64_t watchdog_check_request(struct request *request, uint64_t now) {
  struct gate *gate = &request->queue->gate;
  if (gate_has_failed(gate)) {
    return now;
  }
  gate_note_slow(gate);
  enum member_status worst = LATE;
  uint64_t paused_until = atomic_load(&control.shared->paused_until);
  for (int member = gate->busy ? 0 : gate->arrived; member < gate->size; member++) {
    enum member_status status = status_of(gate, member);
    if (status > worst) {
      worst = status;
    }
    if (status == LATE) {
      paused_until = size_max(paused_until, atomic_load(&gate_rank(gate, member)->guard_until));
    }
  }
  if (!request->waiting_since) {
    request->waiting_since = now;
  }
  uint64_t since = size_max(request->waiting_since, request->timeout_pauses ? paused_until : 0);
  uint64_t deadline = clock_add(since, request->timeout);
  if (worst > LATE || now >= deadline) {
    fail_for(request, worst);
  }
  if (gate->area && !gate->busy) {
    return deadline;
  }
  // Nobody wakes us when a device finishes, or when the lock of the gate table is free, so those
  // waits poll. Each interval is a small share of the time that the call has waited so far.
  return size_min(deadline,
                  now + size_min((now - request->waiting_since) / 16, LONGEST_POLL_INTERVAL));
}
