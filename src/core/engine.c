// Runs requests. If no other work is pending, a blocking call is advanced directly, without a queue
// or a lock. Otherwise each request waits in its call queue, and one thread at a time, the driver,
// advances all queues. The driver is the script's thread while that thread waits, and otherwise the
// background thread.
#include "core/engine.h"

#include "base/thread.h"
#include "control/backoff.h"
#include "control/deadlock.h"
#include "control/rank_link.h"
#include "control/trace.h"
#include "core/engine_driver.h"
#include "core/in_flight.h"
#include "core/inline_call.h"
#include "core/watchdog.h"

// A sleeping thread wakes by itself this often and tries its work again. The proof of deadlock
// needs those retries.
#define TICK (100 * CLOCK_MILLISECOND)

// While no async work is pending, the background thread looks at the calls in flight this often.
#define IN_FLIGHT_INTERVAL (20 * CLOCK_MILLISECOND)

uint64_t backoff_waited;

pthread_mutex_t engine_driver_lock = PTHREAD_MUTEX_INITIALIZER;
struct call_queues engine_active_queues;

static pthread_mutex_t inbox_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t background_needed;
static STAILQ_HEAD(, request) inbox = STAILQ_HEAD_INITIALIZER(inbox);
static atomic_bool inbox_filled;
static atomic_bool script_drives;
static atomic_int pending; // how many submitted requests are not done
static bool background_started;
static uint64_t no_yields_until; // of the script's thread
static atomic_int
    blocking_in_flight; // not counted in `pending`, so that the next call is direct too
static atomic_bool has_left_any_in_flight;

__attribute__((constructor)) static void make_condition(void) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&background_needed, &attributes);
}

static void append(struct request *request) {
  if (STAILQ_EMPTY(&request->queue->queue)) {
    LIST_INSERT_HEAD(&engine_active_queues, request->queue, active);
  }
  STAILQ_INSERT_TAIL(&request->queue->queue, request, next);
}

void engine_dequeue(struct call_queue *queue, struct request *request) {
  STAILQ_REMOVE(&queue->queue, request, request, next);
  if (STAILQ_EMPTY(&queue->queue)) {
    LIST_REMOVE(queue, active);
  }
}

// A receive from any rank has moved to a channel, or back.
static void prepend(struct request *request) {
  if (STAILQ_EMPTY(&request->queue->queue)) {
    LIST_INSERT_HEAD(&engine_active_queues, request->queue, active);
  }
  STAILQ_INSERT_HEAD(&request->queue->queue, request, next);
}

void engine_drain_inbox(void) {
  pthread_mutex_lock(&inbox_lock);
  for (struct request *request; (request = STAILQ_FIRST(&inbox));) {
    STAILQ_REMOVE_HEAD(&inbox, next);
    append(request);
  }
  atomic_store(&inbox_filled, false);
  pthread_mutex_unlock(&inbox_lock);
}

static struct blocking_call *take_offered_call(struct gate *gate) {
  struct blocking_call *call = gate->offered_call;
  gate->offered_call = NULL;
  return call;
}

RARE static void leave_in_flight(struct request *request) {
  atomic_fetch_add(&blocking_in_flight, !request->launch.is_async);
  append(in_flight_begin(request));
  if (!atomic_exchange(&has_left_any_in_flight, true)) {
    engine_wake_background();
  }
}

void engine_finish(struct request *request) {
  bool is_async = request->launch.is_async;
  bool was_in_flight = request->queue == &request->group->in_flight;
  bool is_orphan = request->is_orphan;
  if (request->launch.is_in_flight) {
    leave_in_flight(request);
    if (is_async) {
      return;
    }
  }
  request->ended = trace_is_on() ? clock_now() : 0;
  atomic_fetch_sub(was_in_flight && !is_async ? &blocking_in_flight : &pending, 1);
  if (was_in_flight) {
    in_flight_end(request);
  }
  if (!is_orphan) {
    // After this store the script may free the request, and also its queue if that is empty.
    atomic_store(&request->done, true);
  }
}

bool engine_advance_queue(struct call_queue *queue) {
  bool moved = false;
  for (bool more = true; more;) {
    struct request *request = STAILQ_FIRST(&queue->queue);
    enum progress progress = request_advance(request);
    if (request->queue->gate.offered_call) {
      blocking_call_run_on_worker(take_offered_call(&request->queue->gate));
    }
    moved |= progress != PROGRESS_NONE;
    if (progress != PROGRESS_DONE && request->queue == queue) {
      break;
    }
    engine_dequeue(queue, request);
    more = !STAILQ_EMPTY(&queue->queue);
    if (progress == PROGRESS_DONE) {
      engine_finish(request);
    } else {
      prepend(request);
    }
  }
  return moved;
}

static bool advance_direct(struct request *request) {
  enum progress progress = request_advance(request);
  if (progress == PROGRESS_DONE && request->launch.is_in_flight) {
    leave_in_flight(request);
  }
  if (progress == PROGRESS_DONE) {
    atomic_store_explicit(&request->done, true, memory_order_relaxed);
  }
  return progress != PROGRESS_NONE;
}

// Advances `direct`, which is a request that is not queued. If `direct` is NULL, advances all
// queued requests. Returns whether anything moved. Beside calls in flight, a direct request needs
// the lock too, and those calls are advanced whenever it has to wait.
static bool advance(struct request *direct) {
  if (direct && !direct->launch.is_issued &&
      atomic_load_explicit(&blocking_in_flight, memory_order_acquire) == 0) {
    return advance_direct(direct);
  }
  pthread_mutex_lock(&engine_driver_lock);
  bool moved = direct && advance_direct(direct);
  if (moved) {
    pthread_mutex_unlock(&engine_driver_lock);
    return true;
  }
  if (atomic_load(&inbox_filled)) {
    engine_drain_inbox();
  }
  for (struct call_queue *queue = LIST_FIRST(&engine_active_queues), *next; queue; queue = next) {
    next = LIST_NEXT(queue, active);
    moved |= engine_advance_queue(queue);
  }
  pthread_mutex_unlock(&engine_driver_lock);
  return moved;
}

// Runs the watchdog on the first request of each queue, and on `awaited`. Returns the time at which
// it must run again.
static uint64_t run_watchdog(struct request *awaited) {
  uint64_t now = clock_now();
  uint64_t wake_at = now + TICK;
  pthread_mutex_lock(&engine_driver_lock);
  struct call_queue *queue;
  LIST_FOREACH (queue, &engine_active_queues, active) {
    wake_at = size_min(wake_at, watchdog_check_request(STAILQ_FIRST(&queue->queue), now));
  }
  if (awaited && !atomic_load(&awaited->done)) {
    wake_at = size_min(wake_at, watchdog_check_request(awaited, now));
  }
  pthread_mutex_unlock(&engine_driver_lock);
  return wake_at;
}

// Whether a library's work may let this rank move by itself. The end of an unchecked call is
// nothing that other members wait for, unless another request can then begin.
static bool may_move(const struct call_queue *queue) {
  const struct request *first = STAILQ_FIRST(&queue->queue);
  bool has_next = STAILQ_NEXT(first, next) && queue != &first->group->in_flight;
  bool is_working = queue->gate.busy && in_flight_find_blocker(first) == first;
  return first->is_cancelled || (is_working && (!queue->gate.is_unchecked || has_next));
}

static bool any_queue_may_move(const struct call_queue *awaited) {
  struct call_queue *queue = LIST_FIRST(&engine_active_queues);
  while (queue && (queue == awaited || !may_move(queue))) {
    queue = LIST_NEXT(queue, active);
  }
  return queue || (awaited->gate.busy && !awaited->gate.is_unchecked);
}

uint64_t engine_check_wait(struct request *awaited, struct request *direct, bool is_one_of_many) {
  uint64_t wake_at = run_watchdog(awaited);
  if (advance(direct) || (awaited && atomic_load(&awaited->done))) {
    return 0;
  }
  if (awaited) {
    pthread_mutex_lock(&engine_driver_lock);
    const struct call_queue *queue = in_flight_find_blocker(awaited)->queue;
    if (any_queue_may_move(queue)) {
      deadlock_note_moving();
    } else if (is_one_of_many) {
      deadlock_note_blocked(&queue->gate, (struct rank_range){0, 1, control.shared->world_size});
    } else {
      deadlock_note_blocked(&queue->gate,
                            queue->is_for_any ? awaited->group->range : (struct rank_range){0});
    }
    pthread_mutex_unlock(&engine_driver_lock);
    if (!control.shared->supervised) {
      deadlock_search(deadlock_fail);
    }
  }
  return wake_at;
}

// Unless some work moves, sleeps until something may have changed. Returns whether any has moved.
RARE static bool sleep_unless_moved(struct request *awaited, struct request *direct) {
  uint32_t generation = control_prepare_sleep();
  uint64_t wake_at = engine_check_wait(awaited, direct, false);
  if (wake_at) {
    rank_link_before_sleep();
    control_sleep(generation, wake_at);
  }
  return !wake_at;
}

static uint64_t watch_inline_call(struct request *request) {
  return engine_check_wait(request, request, false);
}

RARE static void make_offered_call(struct request *request, const struct engine_waiter *waiter,
                                   void *context) {
  struct blocking_call *call = take_offered_call(&request->queue->gate);
  if (request->timeout >= INLINE_CALL_LEAST_TIMEOUT && waiter->prepare_to_block(context)) {
    inline_call_run(request, call, watch_inline_call);
  } else {
    blocking_call_run_on_worker(call);
  }
}

static bool background_should_drive(void) {
  return atomic_load(&pending) > 0 && !atomic_load(&script_drives);
}

static void await_need(void) {
  struct timespec due = clock_timespec(clock_now() + IN_FLIGHT_INTERVAL);
  pthread_mutex_lock(&inbox_lock);
  if (!background_should_drive() && atomic_load(&has_left_any_in_flight)) {
    pthread_cond_timedwait(&background_needed, &inbox_lock, &due);
  } else if (!background_should_drive()) {
    pthread_cond_wait(&background_needed, &inbox_lock);
  }
  pthread_mutex_unlock(&inbox_lock);
}

static void *drive_in_background(void *unused) {
  // A yield would hand a whole time slice to the script's computation.
  uint64_t never_yield = CLOCK_NEVER;
  for (struct backoff backoff = {0};;) {
    if (!background_should_drive()) {
      await_need();
      if (atomic_load(&blocking_in_flight) > 0 && !engine_check_wait(NULL, NULL, false)) {
        deadlock_note_moving();
      }
      continue;
    }
    bool moved = advance(NULL);
    if (!moved && !backoff_pause(&backoff, NULL, &never_yield)) {
      moved = sleep_unless_moved(NULL, NULL);
    }
    if (moved) {
      deadlock_note_moving();
      backoff = (struct backoff){0};
    }
  }
  return NULL;
}

RARE bool engine_start_background(struct error *error) {
  if (!background_started) {
    background_started = thread_start(drive_in_background, NULL, error);
  }
  return background_started;
}

// The background thread may be waiting for work on its condition variable, or for other ranks on
// this rank's futex word. This wakes it from either wait.
void engine_wake_background(void) {
  pthread_mutex_lock(&inbox_lock);
  pthread_cond_signal(&background_needed);
  pthread_mutex_unlock(&inbox_lock);
  control_wake_self();
}

bool engine_is_idle(void) { return atomic_load_explicit(&pending, memory_order_acquire) == 0; }

void engine_submit(struct request *request, bool background) {
  request->is_async = background;
  if (request_is_on_stream(request)) {
    request_issue(request, false);
  }
  request->queued = true;
  if (!request->timeout_pauses) {
    request->waiting_since = clock_now();
  }
  pthread_mutex_lock(&inbox_lock);
  STAILQ_INSERT_TAIL(&inbox, request, next);
  atomic_fetch_add(&pending, 1);
  atomic_store(&inbox_filled, true);
  pthread_mutex_unlock(&inbox_lock);
  if (background) {
    engine_wake_background();
  }
}

static void stop_driving(void) {
  deadlock_note_moving();
  atomic_store(&script_drives, false);
  if (atomic_load(&pending) > 0 && background_started) {
    engine_wake_background();
  }
}

void engine_wait(struct request *request, const struct engine_waiter *waiter, void *context) {
  if (!request->queued && !engine_is_idle()) {
    engine_submit(request, false);
  }
  struct request *direct = request->queued ? NULL : request;
  if (direct && request_is_on_stream(request)) {
    request_issue(request, true);
  }
  atomic_store_explicit(&script_drives, !direct, memory_order_relaxed);
  for (struct backoff backoff = {0}; !atomic_load_explicit(&request->done, memory_order_acquire);) {
    bool moved = advance(direct);
    if (!moved &&
        !backoff_pause(&backoff, direct ? &direct->queue->gate : NULL, &no_yields_until)) {
      const char *reason = waiter->before_sleep(context);
      if (reason) {
        engine_cancel(request, reason);
      } else {
        moved = sleep_unless_moved(request, direct);
      }
    }
    if (moved) {
      deadlock_note_moving();
      backoff_end(&backoff);
    }
    if (direct && direct->queue->gate.offered_call) {
      make_offered_call(direct, waiter, context);
      deadlock_note_moving();
    }
  }
  if (!direct) {
    stop_driving();
  }
}

// A wait that ends by itself is in no deadlock.
void engine_wait_for_any(struct request *(*find_pending)(void *context),
                         const struct engine_waiter *waiter, void *context, uint64_t deadline) {
  atomic_store(&script_drives, true);
  struct backoff backoff = {0};
  for (struct request *request; (request = find_pending(context)) && clock_now() < deadline;) {
    bool moved = advance(NULL);
    if (!moved && !backoff_pause(&backoff, NULL, &no_yields_until)) {
      if (waiter->before_sleep(context)) {
        break;
      }
      uint32_t generation = control_prepare_sleep();
      uint64_t wake_at = engine_check_wait(deadline == CLOCK_NEVER ? request : NULL, NULL, true);
      moved = !wake_at || !find_pending(context);
      if (!moved) {
        rank_link_before_sleep();
        control_sleep(generation, size_min(wake_at, deadline));
      }
    }
    if (moved) {
      deadlock_note_moving();
      backoff_end(&backoff);
    }
  }
  stop_driving();
}

struct request *engine_adopt_in_flight(void) {
  pthread_mutex_lock(&engine_driver_lock);
  struct request *request = in_flight_adopt();
  pthread_mutex_unlock(&engine_driver_lock);
  return request;
}
