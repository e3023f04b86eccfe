// Ends requests before they are done: by withdrawing one that has not begun, or by failing a gate.
#include <stdlib.h>

#include "base/clock.h"
#include "control/deadlock.h"
#include "core/engine.h"
#include "core/engine_driver.h"
#include "core/in_flight.h"

void engine_withdraw(struct request *request) {
  pthread_mutex_lock(&engine_driver_lock);
  engine_drain_inbox();
  if (!atomic_load(&request->done) && request_withdraw(request)) {
    engine_dequeue(request->queue, request);
    engine_finish(request);
  }
  pthread_mutex_unlock(&engine_driver_lock);
}

// Such a request may be waiting for another queue's abort.
static bool is_stopping(const struct call_queue *queue) {
  const struct request *first = STAILQ_FIRST(&queue->queue);
  return first->is_cancelled || (first->order && queue->gate.failure);
}

// Fails the requests of a queue one after another, up to and including `last`, or all of them if
// `last` is NULL. Each request is advanced before it is failed, so that the other members hear of
// the failure through the gate.
static void cancel_in_queue(struct call_queue *queue, const struct request *last,
                            const char *reason) {
  pthread_mutex_lock(&engine_driver_lock);
  engine_drain_inbox();
  for (bool advanced = false; last ? !atomic_load(&last->done) : !STAILQ_EMPTY(&queue->queue);
       advanced = !advanced) {
    queue = last ? last->queue : queue; // It may have moved on to the calls in flight.
    STAILQ_FIRST(&queue->queue)->must_stop = true;
    if (!advanced) {
      engine_advance_queue(queue);
    } else if (is_stopping(queue)) {
      pthread_mutex_unlock(&engine_driver_lock);
      nanosleep(&(struct timespec){.tv_nsec = 100 * CLOCK_MICROSECOND}, NULL);
      (void)engine_check_wait(NULL, NULL, false);
      pthread_mutex_lock(&engine_driver_lock);
    } else if (last && last->cause) {
      struct failure *failure = gate_new_failure(&queue->gate, last->cause->kind);
      failure_relay(failure, last->cause, control.self->rank);
      gate_fail(&queue->gate, failure);
    } else {
      gate_fail_here(&queue->gate, FAILURE_INTERRUPTED, reason);
    }
  }
  pthread_mutex_unlock(&engine_driver_lock);
}

RARE void engine_cancel(struct request *request, const char *reason) {
  if (atomic_load(&request->done)) { // the request's queue may have been freed
    return;
  }
  if (!request->queued) {
    engine_submit(request, false);
  }
  cancel_in_queue(request->queue, request, reason);
  deadlock_note_moving();
}

void engine_cancel_async_launches(const char *reason) {
  pthread_mutex_lock(&engine_driver_lock);
  engine_drain_inbox();
  const struct request *first = NULL;
  const struct call_queue *queue;
  LIST_FOREACH (queue, &engine_active_queues, active) {
    const struct request *request;
    STAILQ_FOREACH (request, &queue->queue, next) {
      first =
          request->launch.is_async && (!first || request->order < first->order) ? request : first;
    }
  }
  if (first) {
    struct failure *failure = gate_new_failure(&first->queue->gate, FAILURE_INTERRUPTED);
    error_set(&failure->detail, "%s", reason);
    failure_blame(failure, control.self->rank);
    in_flight_fail_from(first->order, failure);
    free(failure);
  }
  pthread_mutex_unlock(&engine_driver_lock);
  engine_wake_background();
}

static void cancel_all_in_queue(struct call_queue *queue, void *reason) {
  cancel_in_queue(queue, NULL, reason);
}

void engine_cancel_group(struct group *group, const char *reason) {
  group_each_queue(group, cancel_all_in_queue, (void *)reason);
}
