// Makes and ends the requests that watch calls in flight, and keeps them in the script's order.
#include "core/in_flight.h"

#include <stdlib.h>

#include "base/clock.h"

// The time that a failure gets to reach the members of other nodes.
#define RELAY_DELAY (100 * CLOCK_MILLISECOND)

static TAILQ_HEAD(, request) calls = TAILQ_HEAD_INITIALIZER(calls);
static struct request *failed_orphan;

// The failure that the calls from `first` to `last` in the order inherit.
static struct {
  struct failure *failure;
  uint64_t first, last;
  uint64_t cancel_at; // when they may be cancelled
} cause;

struct request *in_flight_begin(struct request *request) {
  struct group *group = request->group;
  const struct gate *gate = &group->collectives.gate;
  if (!group->in_flight.gate.area) {
    gate_open_view(&group->in_flight.gate, gate);
  }
  if (!request->launch.is_async) {
    request = memcpy(memory_resize(NULL, sizeof *request), request, sizeof *request);
    request->is_orphan = request->queued = true;
    request->input = request->output = NULL;
    request->transfer.launch = &request->launch;
    atomic_fetch_add(&group->orphans, 1);
  }
  request->launch.is_in_flight = false;
  request->queue = &group->in_flight;
  request->stage = STAGE_IN_FLIGHT;
  request->sequence = gate->sequence;
  request->sync_seq = gate->sync_seq;
  request->waiting_since = 0;
  TAILQ_INSERT_TAIL(&calls, request, in_flight);
  return request;
}

void in_flight_free(struct request *request) {
  atomic_fetch_sub(&request->group->orphans, 1);
  free(request->failure);
  free(request);
}

void in_flight_end(struct request *request) {
  TAILQ_REMOVE(&calls, request, in_flight);
  if (request->is_orphan && request->failure &&
      (!failed_orphan || request->order < failed_orphan->order)) {
    if (failed_orphan) {
      in_flight_free(failed_orphan);
    }
    atomic_store(&request->done, true);
    failed_orphan = request;
  } else if (request->is_orphan) {
    in_flight_free(request);
  }
}

bool in_flight_is_behind(const struct request *request) {
  return request->order && !TAILQ_EMPTY(&calls) && TAILQ_FIRST(&calls)->order < request->order;
}

static struct request *first_blocking(void) {
  struct request *request = TAILQ_FIRST(&calls);
  while (request && request->launch.is_async) {
    request = TAILQ_NEXT(request, in_flight);
  }
  return request;
}

const struct request *in_flight_find_blocker(const struct request *request) {
  // Unless it has failed, a call may overtake async ones.
  const struct request *first =
      request->queue->gate.failure ? TAILQ_FIRST(&calls) : first_blocking();
  return first && first->order < request->order ? first : request;
}

static bool inherits_failure(const struct request *request) {
  return request->order >= cause.first && request->order <= cause.last;
}

void in_flight_pass_on_failure(struct request *request) {
  struct gate *gate = &request->queue->gate;
  if (inherits_failure(request) && !gate->failure) {
    struct failure *failure = gate_new_failure(gate, cause.failure->kind);
    failure_relay(failure, cause.failure, control.self->rank);
    gate_fail(gate, failure);
  }
}

// The other members of those calls must know before the device goes on to them.
void in_flight_fail_from(uint64_t order, const struct failure *failure) {
  free(cause.failure);
  cause.failure = failure_copy(failure);
  cause.first = order;
  cause.last = size_max(cause.last, request_count_issued());
  cause.cancel_at = 0;
  struct request *request;
  TAILQ_FOREACH (request, &calls, in_flight) {
    struct gate *gate = &request->queue->gate;
    if (request->order >= order && !gate->failure &&
        request == STAILQ_FIRST(&request->queue->queue)) {
      request_watch(request);
      in_flight_pass_on_failure(request);
      cause.cancel_at = gate->is_multi_node ? clock_now() + RELAY_DELAY : cause.cancel_at;
    }
  }
}

// An abort waits for the device to come to the call, so it cannot end before the earlier calls do.
bool in_flight_may_cancel(struct request *request) {
  if (!request->launch.is_unfinished || !control.shared->call_logs) {
    return true;
  }
  bool is_behind = in_flight_is_behind(request) && !inherits_failure(TAILQ_FIRST(&calls));
  if (is_behind && !request->must_stop) {
    return false;
  }
  if (is_behind || !inherits_failure(request)) {
    in_flight_fail_from(is_behind ? 1 : request->order, request->queue->gate.failure);
  }
  if (request->queue == &request->group->in_flight && !request->launch.is_async) {
    cause.last = UINT64_MAX; // The script may go on to use the output.
  }
  return clock_now() >= cause.cancel_at;
}

struct request *in_flight_adopt(void) {
  struct request *request = failed_orphan ? failed_orphan : first_blocking();
  failed_orphan = NULL;
  if (request) {
    request->is_orphan = false;
  } else {
    cause.last = size_min(cause.last, request_count_issued());
  }
  return request;
}
