// The checks on a call that has been waiting for a while.
#include "core/watchdog.h"

#include <stdlib.h>

#include "base/clock.h"
#include "control/deadlock.h"

#define LONGEST_NAP (5 * CLOCK_MILLISECOND)

// Why a member has not arrived. A graver reason comes later, and hides the lesser ones.
enum absence { ARRIVED, LATE, FREED, RESET, EXITED, FAILED };

static enum absence absence_of(const struct gate *gate, int member) {
  if (!gate->waiting && !gate->busy) {
    return ARRIVED;
  }
  int state = atomic_load(&gate_rank(gate, member)->state);
  int leave_reason = atomic_load(&gate_area_members(gate->area)[member].leave_reason);
  // Read last, since a member may do its part and then leave.
  if (gate_area_reached(gate->area, member, gate->sync_seq + gate->busy)) {
    return ARRIVED;
  }
  if (state != RANK_RUNNING) {
    return gate->skips_gone ? ARRIVED : state == RANK_FAILED ? FAILED : EXITED;
  }
  return leave_reason == GATE_FREED ? FREED : leave_reason == GATE_RESET ? RESET : LATE;
}

static void fail_for(struct request *request, enum absence absence) {
  static const struct {
    enum failure_kind kind;
    const char *detail;
  } verdicts[] = {
      [LATE] = {FAILURE_TIMEOUT, ""},
      [FREED] = {FAILURE_PEER_EXITED, "freed the group"},
      [RESET] = {FAILURE_MISMATCH, "a member reset the group in place of making this call"},
      [EXITED] = {FAILURE_PEER_EXITED, ""},
      [FAILED] = {FAILURE_PEER_FAILED, ""},
  };
  struct gate *gate = &request->queue->gate;
  struct failure *failure = gate_new_failure(gate, verdicts[absence].kind);
  error_set(&failure->detail, "%s", verdicts[absence].detail);
  failure->seconds = (double)request->timeout / 1e9;
  bool blamed = false;
  for (int member = gate->busy ? 0 : gate->arrived; member < gate->size; member++) {
    if (absence_of(gate, member) == absence) {
      failure_blame(failure, gate_rank(gate, member)->rank);
      blamed = true;
    }
  }
  if (absence == LATE) {
    deadlock_add_origins(failure, request->waiting_since);
  }
  if (blamed || !gate->area) {
    gate_fail(gate, failure);
  } else { // things have changed since the caller looked
    free(failure);
  }
}

uint64_t watchdog_check_request(struct request *request, uint64_t now) {
  struct gate *gate = &request->queue->gate;
  if (gate_has_failed(gate)) {
    return now;
  }
  gate_note_slow(gate);
  enum absence gravest = LATE;
  uint64_t paused_until = atomic_load(&control.shared->paused_until);
  for (int member = gate->busy ? 0 : gate->arrived; member < gate->size; member++) {
    enum absence absence = absence_of(gate, member);
    gravest = absence > gravest ? absence : gravest;
    if (absence == LATE) {
      paused_until = size_max(paused_until, atomic_load(&gate_rank(gate, member)->guard_until));
    }
  }
  if (!request->waiting_since) {
    request->waiting_since = now;
  }
  uint64_t since = size_max(request->waiting_since, request->timeout_pauses ? paused_until : 0);
  uint64_t deadline = clock_add(since, request->timeout);
  if (gravest > LATE || now >= deadline) {
    fail_for(request, gravest);
  }
  if (gate->area && !gate->busy) {
    return deadline;
  }
  // Nobody rings for a device, or for the table of gates. Naps add a small share to the wait.
  return size_min(deadline, now + size_min((now - request->waiting_since) / 16, LONGEST_NAP));
}
