// Fails a waiting call if a member will never arrive, or if its timeout has run out. For a group on
// several nodes only the hub can tell that, so the wait is reported to it instead.
#include "core/watchdog.h"

#include <stdlib.h>

#include "base/clock.h"
#include "control/deadlock.h"
#include "control/gate_exchange.h"
#include "control/member_status.h"
#include "control/rank_link.h"
#include "core/in_flight.h"
#include "core/match.h"

#define LONGEST_POLL_INTERVAL (5 * CLOCK_MILLISECOND)
#define LARGE_GROUP 64
#define PATIENCE_PER_MEMBER (100 * CLOCK_MICROSECOND)
// From this long into a wait on another node, the rank tests its links.
#define PROBE_AFTER (100 * CLOCK_MILLISECOND)

// In an unchecked call, those who have begun it may only be waiting for those who have not.
static bool has_absent_member(const struct gate *gate) {
  int member = 0;
  while (member < gate->size && gate_area_has_come_to(gate->area, member, gate->sync_seq)) {
    member++;
  }
  return member < gate->size;
}

static enum member_status status_of(const struct gate *gate, int member) {
  if (!gate->waiting && !gate->busy) {
    return MEMBER_ARRIVED;
  }
  int state = atomic_load(&gate_rank(gate, member)->state);
  int leave_reason = atomic_load(&gate_area_members(gate->area)[member].leave_reason);
  // This must be read after the state and the reason, because a member may arrive and then leave.
  // What a device has sent in an unchecked call may be lost with its process.
  if (gate->is_unchecked
          ? (state != RANK_FAILED || !gate->device.state) &&
                atomic_load(&gate_area_members(gate->area)[member].finished) >= gate->sequence
          : gate_area_has_come_to(gate->area, member, gate->sync_seq + gate->busy)) {
    return MEMBER_ARRIVED;
  }
  enum member_status status = member_status_of_absent(state, leave_reason, gate->skips_ended);
  bool awaits_others = gate->is_unchecked && status == MEMBER_LATE &&
                       gate_area_has_come_to(gate->area, member, gate->sync_seq) &&
                       has_absent_member(gate);
  return awaits_others ? MEMBER_ARRIVED : status;
}

// The rank at the other end of a link that has been silent for at least this long, or NULL. Only a
// link to a node of the gate counts.
static const struct rank_slot *find_cut_link(const struct gate *gate, uint64_t since,
                                             uint64_t silent_for) {
  struct silent_link link = control.self->silent_link;
  if (!gate->is_multi_node || link.seen_at < since || link.silent_for < silent_for) {
    return NULL;
  }
  const struct rank_slot *other = &control.shared->ranks[control_find_slot(link.rank)];
  for (int member = 0; member < gate->size; member++) {
    if (gate_rank(gate, member)->node == other->node) {
      return other;
    }
  }
  return NULL;
}

static enum gate_stage stage_of(const struct gate *gate, int member) {
  if (gate->busy && atomic_load(&gate_rank(gate, member)->stopped_since)) {
    return GATE_UNKNOWN;
  }
  return gate_stage_of(atomic_load(&gate_area_members(gate->area)[member].progress),
                       gate->sequence);
}

static enum gate_stage find_least_stage(const struct gate *gate) {
  enum gate_stage least = GATE_RUNNING;
  for (int member = 0; member < gate->size; member++) {
    if (status_of(gate, member) == MEMBER_LATE && stage_of(gate, member) < least) {
      least = stage_of(gate, member);
    }
  }
  return least;
}

// Fails the request's gate, and blames the members that have this status.
static void fail_for(struct request *request, enum member_status status) {
  struct gate *gate = &request->queue->gate;
  struct failure *failure = gate_new_failure(gate, FAILURE_TIMEOUT);
  member_status_explain(status, failure);
  failure->seconds = (double)request->timeout / 1e9;
  const struct rank_slot *cut_off = find_cut_link(gate, request->waiting_since, LINK_LEAST_SILENCE);
  if (status == MEMBER_LATE && cut_off) {
    member_status_blame_link(failure, control.self, cut_off);
    gate_fail(gate, failure);
    return;
  }
  bool blamed = false;
  enum gate_stage least = status == MEMBER_LATE ? find_least_stage(gate) : GATE_RUNNING;
  for (int member = gate->busy ? 0 : gate->arrived; member < gate->size; member++) {
    if (status_of(gate, member) == status && stage_of(gate, member) <= least) {
      failure_blame(failure, gate_rank(gate, member)->rank);
      blamed = true;
    }
  }
  if (status == MEMBER_LATE) {
    deadlock_add_origins(failure, request->waiting_since, gate);
  }
  if (blamed || !gate->area) {
    gate_fail(gate, failure);
  } else { // no member has this status any more
    free(failure);
  }
}

// A link that stays silent fails the call even if that has no timeout. If a whole node is silent,
// the hub has given it up by then.
static void check_links(const struct request *request, uint64_t now) {
  struct gate *gate = &request->queue->gate;
  rank_link_lock();
  rank_link_probe(now, now - request->waiting_since);
  rank_link_unlock();
  const struct rank_slot *cut_off =
      find_cut_link(gate, request->waiting_since, 2 * control.shared->heartbeat);
  if (cut_off) {
    struct failure *failure = gate_new_failure(gate, FAILURE_BACKEND);
    member_status_blame_link(failure, control.self, cut_off);
    gate_fail(gate, failure);
  }
}

// A call that waits for its turn to launch is held up by another call of one of its members. That
// call knows the culprit, so it gets to time out first.
static uint64_t deadline_of(const struct request *request, uint64_t paused_until) {
  uint64_t since = size_max(request->waiting_since, request->timeout_pauses ? paused_until : 0);
  uint64_t delay =
      request->launch.awaits_turn ? size_min(control.shared->grace / 2, CLOCK_SECOND) : 0;
  return clock_add(clock_add(since, delay), request->timeout);
}

static uint64_t report_to_judge(const struct request *request, uint64_t now) {
  uint64_t deadline = deadline_of(request, atomic_load(&control.shared->paused_until));
  struct gate_wait wait = {.timeout = request->timeout,
                           .pauses = request->timeout_pauses,
                           .is_overdue = now >= deadline};
  uint64_t due =
      gate_exchange_report_wait(&request->queue->gate, wait, now - request->waiting_since);
  return wait.is_overdue ? due : size_min(due, deadline);
}

static uint64_t check_members(struct request *request, uint64_t now) {
  const struct gate *gate = &request->queue->gate;
  enum member_status worst = MEMBER_LATE;
  uint64_t paused_until = atomic_load(&control.shared->paused_until);
  for (int member = 0; member < gate->size; member++) {
    enum member_status status =
        gate->busy || member >= gate->arrived ? status_of(gate, member) : MEMBER_ARRIVED;
    if (status > worst) {
      worst = status;
    }
    // A member that has just come from a guard may be the reason why the call has lasted so long.
    uint64_t until = member_status_paused_until(gate_rank(gate, member));
    if (status == MEMBER_LATE || until != CLOCK_NEVER) {
      paused_until = size_max(paused_until, until);
    }
  }
  uint64_t deadline = deadline_of(request, paused_until);
  if (worst > MEMBER_LATE || now >= deadline) {
    fail_for(request, worst);
    return now;
  }
  return deadline;
}

// A peer that has freed the group may never have come to this channel, and then has left no mark on
// it.
static void note_freed_peer(const struct request *request) {
  const struct gate *gate = &request->queue->gate;
  int peer = request->receiving ? (int)request->call.sender : request->call.root;
  if (gate->is_channel && gate->area && !gate->is_multi_node &&
      group_is_freed_by(request->group, peer)) {
    atomic_store(&gate_area_members(gate->area)[1 - gate->member].leave_reason, GATE_FREED);
  }
}

static uint64_t check_senders(struct request *request, uint64_t now) {
  const struct gate *everybody = &request->group->collectives.gate;
  uint64_t paused_until = atomic_load(&control.shared->paused_until);
  for (int member = 0; member < everybody->size; member++) {
    if (member != everybody->member) {
      paused_until =
          size_max(paused_until, member_status_paused_until(gate_rank(everybody, member)));
    }
  }
  uint64_t deadline = deadline_of(request, paused_until);
  return match_fail_if_hopeless(request, now >= deadline) ? now : deadline;
}

uint64_t watchdog_check_request(struct request *request, uint64_t now) {
  struct gate *gate = &request->queue->gate;
  bool is_behind = in_flight_is_behind(request);
  if (!is_behind && request->queue == &request->group->in_flight) {
    gate_note_stage(gate, GATE_RUNNING);
  }
  if (!request->waiting_since || is_behind) {
    request->waiting_since = now;
  }
  if (gate->is_multi_node && now >= request->waiting_since + PROBE_AFTER) {
    check_links(request, now);
  }
  if (gate_has_failed(gate)) {
    return request->is_cancelled || request->order ? now + CLOCK_MILLISECOND : now;
  }
  if (request->queue->is_for_any) {
    return check_senders(request, now);
  }
  note_freed_peer(request);
  // It takes long to look at every member of a large group, and all would do so at every call.
  uint64_t first_look = request->waiting_since +
                        size_min(request->timeout, (uint64_t)gate->size * PATIENCE_PER_MEMBER);
  if (gate->size >= LARGE_GROUP && !gate->exchange && gate->waiting && now < first_look) {
    return first_look;
  }
  bool has_judge = gate->exchange && (gate->waiting || gate->busy) &&
                   !atomic_load(&control.shared->has_lost_hub);
  uint64_t due = has_judge ? report_to_judge(request, now) : check_members(request, now);
  if (gate->area && !gate->busy) {
    return due;
  }
  if (gate_awaits_cpu_library(gate)) { // It may be waiting for its turn to connect.
    return size_min(due, now + LONGEST_POLL_INTERVAL);
  }
  // Nobody wakes us when a device finishes, or when the lock of the gate table is free, so those
  // waits poll. Each interval is a small share of the time that the call has waited so far.
  return size_min(due, now + size_min((now - request->waiting_since) / 16, LONGEST_POLL_INTERVAL));
}
