// Finds a sender for a receive from any rank.
#include "core/match.h"

#include "control/deadlock.h"
#include "control/gate_channel.h"
#include "control/member_status.h"
#include "control/rank_link.h"

// The senders take turns, so that none is starved. A channel with a receive of its own is left to
// that.
static bool choose_sender(struct request *request) {
  struct call_queue *queue = request->queue;
  int size = request->group->size;
  if (request->group->collectives.gate.is_multi_node) {
    rank_link_lock();
    rank_link_poll();
    rank_link_unlock();
  }
  for (int i = 0; i < size; i++) {
    int sender = (queue->next_sender + i) % size;
    struct call_queue *channel = queue->siblings->channels[2 * sender + 1];
    if (STAILQ_EMPTY(&channel->queue) && gate_channel_has_send(&channel->gate)) {
      queue->next_sender = sender + 1;
      request->call.sender = (uint32_t)sender;
      request->queue = channel;
      return true;
    }
  }
  return false;
}

enum progress match_step(struct request *request) {
  struct gate *gate = &request->queue->gate;
  gate->sequence = 1;
  gate->call = request->call;
  if (gate->failure) {
    request->failure = failure_copy(gate->failure);
    gate_detach(gate, GATE_RESET);
    return PROGRESS_DONE;
  }
  if (!request->must_stop && choose_sender(request)) {
    return PROGRESS_SOME;
  }
  gate->waiting = gate->area || gate_attach(gate);
  return gate->failure ? PROGRESS_SOME : PROGRESS_NONE;
}

void match_undo(struct request *request) {
  request->call.sender = CALL_ANY_SENDER;
  request->queue = request->queue->siblings->from_any;
}

static enum member_status status_of(const struct group *group, int member) {
  int state = atomic_load(&control.shared->ranks[group->member_slots[member]].state);
  return member == group->rank
             ? MEMBER_ARRIVED
             : member_status_of_absent(
                   state, group_is_freed_by(group, member) ? GATE_FREED : GATE_PRESENT, false);
}

bool match_fail_if_hopeless(struct request *request, bool is_overdue) {
  const struct group *group = request->group;
  int counts[MEMBER_FAILED + 1] = {0};
  for (int member = 0; member < group->size; member++) {
    counts[status_of(group, member)]++;
  }
  enum member_status status = MEMBER_LATE;
  if (counts[MEMBER_FAILED] > 0) {
    status = MEMBER_FAILED;
  } else if (counts[MEMBER_EXITED] + counts[MEMBER_FREED] > 0 && counts[MEMBER_LATE] == 0) {
    status = counts[MEMBER_FREED] > 0 ? MEMBER_FREED : MEMBER_EXITED;
  } else if (!is_overdue) {
    return false;
  }
  struct failure *failure = gate_new_failure(&request->queue->gate, FAILURE_TIMEOUT);
  member_status_explain(status, failure);
  failure->seconds = (double)request->timeout / 1e9;
  for (int member = 0; member < group->size; member++) {
    if (status_of(group, member) == status) {
      failure_blame(failure, group->world_ranks[member]);
    }
  }
  if (status == MEMBER_LATE) {
    deadlock_add_origins(failure, request->waiting_since, NULL);
  }
  gate_fail(&request->queue->gate, failure);
  return true;
}
