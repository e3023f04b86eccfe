// Runs requests. With no other work pending, a blocking call is advanced directly, without queue or
// lock. Otherwise requests queue in their lanes, and one thread at a time drives them all: the
// script's while it waits, and else the background thread.
#include "core/engine.h"

#include "base/thread.h"
#include "control/backoff.h"
#include "control/deadlock.h"
#include "control/trace.h"
#include "core/watchdog.h"

// How often a sleeper looks around by itself, which the proof of deadlock needs.
#define TICK (100 * CLOCK_MILLISECOND)

uint64_t backoff_waited;

// Held by the driver, also through long copies, so submitting does not take it.
static pthread_mutex_t driving = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, call_queue) active_queues;

static pthread_mutex_t inbox_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t background_needed = PTHREAD_COND_INITIALIZER;
static STAILQ_HEAD(, request) inbox = STAILQ_HEAD_INITIALIZER(inbox);
static atomic_bool inbox_filled;
static atomic_bool script_drives;
static atomic_int pending;
static bool background_started;

static void empty_inbox(void) {
  pthread_mutex_lock(&inbox_lock);
  for (struct request *request; (request = STAILQ_FIRST(&inbox));) {
    STAILQ_REMOVE_HEAD(&inbox, next);
    if (STAILQ_EMPTY(&request->queue->queue)) {
      LIST_INSERT_HEAD(&active_queues, request->queue, active);
    }
    STAILQ_INSERT_TAIL(&request->queue->queue, request, next);
  }
  atomic_store(&inbox_filled, false);
  pthread_mutex_unlock(&inbox_lock);
}

static bool advance_queue(struct call_queue *queue) {
  bool moved = false;
  for (bool more = true; more;) {
    struct request *request = STAILQ_FIRST(&queue->queue);
    enum progress progress = request_advance(request);
    moved |= progress != PROGRESS_NONE;
    if (progress != PROGRESS_DONE) {
      break;
    }
    STAILQ_REMOVE_HEAD(&queue->queue, next);
    more = !STAILQ_EMPTY(&queue->queue);
    if (!more) {
      LIST_REMOVE(queue, active);
    }
    request->ended = trace_is_on() ? clock_now() : 0;
    atomic_fetch_sub(&pending, 1);
    atomic_store(&request->done, true); // the script may now free it, and an idle lane
  }
  return moved;
}

// Advances `direct`, a request that is not queued, or else all that are.
static bool advance(struct request *direct) {
  if (direct) {
    enum progress progress = request_advance(direct);
    if (progress == PROGRESS_DONE) {
      atomic_store_explicit(&direct->done, true, memory_order_relaxed);
    }
    return progress != PROGRESS_NONE;
  }
  bool moved = false;
  pthread_mutex_lock(&driving);
  if (atomic_load(&inbox_filled)) {
    empty_inbox();
  }
  for (struct call_queue *queue = LIST_FIRST(&active_queues), *next; queue; queue = next) {
    next = LIST_NEXT(queue, active);
    moved |= advance_queue(queue);
  }
  pthread_mutex_unlock(&driving);
  return moved;
}

// Checks the first request of each lane, and `awaited`. Returns when to look again.
static uint64_t watch_all(struct request *awaited) {
  uint64_t now = clock_now();
  uint64_t again = now + TICK;
  pthread_mutex_lock(&driving);
  struct call_queue *queue;
  LIST_FOREACH (queue, &active_queues, active) {
    again = size_min(again, watchdog_check_request(STAILQ_FIRST(&queue->queue), now));
  }
  if (awaited && !atomic_load(&awaited->done)) {
    again = size_min(again, watchdog_check_request(awaited, now));
  }
  pthread_mutex_unlock(&driving);
  return again;
}

static bool any_queue_is_busy(void) {
  struct call_queue *queue = LIST_FIRST(&active_queues);
  while (queue && !queue->gate.busy) {
    queue = LIST_NEXT(queue, active);
  }
  return queue != NULL;
}

// Sleeps until something may have changed, unless something has. Returns whether anything moved.
RARE static bool rest(struct request *awaited, struct request *direct) {
  uint32_t generation = control_prepare_sleep();
  uint64_t again = watch_all(awaited);
  if (advance(direct) || (awaited && atomic_load(&awaited->done))) {
    return true;
  }
  if (awaited) {
    pthread_mutex_lock(&driving);
    if (any_queue_is_busy() || awaited->queue->gate.busy) {
      deadlock_note_moving();
    } else {
      deadlock_note_blocked(&awaited->queue->gate);
    }
    pthread_mutex_unlock(&driving);
    if (!control.shared->supervised) {
      deadlock_search(deadlock_fail);
    }
  }
  control_sleep(generation, again);
  return false;
}

static bool background_should_drive(void) {
  return atomic_load(&pending) > 0 && !atomic_load(&script_drives);
}

static void *drive_in_background(void *unused) {
  uint64_t never_yield = CLOCK_NEVER; // it would hand the script's computation a whole time slice
  for (struct backoff backoff = {0};;) {
    if (!background_should_drive()) {
      pthread_mutex_lock(&inbox_lock);
      while (!background_should_drive()) {
        pthread_cond_wait(&background_needed, &inbox_lock);
      }
      pthread_mutex_unlock(&inbox_lock);
    }
    if (advance(NULL) || (!backoff_pause(&backoff, NULL, &never_yield) && rest(NULL, NULL))) {
      deadlock_note_moving();
      backoff = (struct backoff){0};
    }
  }
  return NULL;
}

RARE bool engine_start_background(struct error *error) {
  background_started = background_started || thread_start(drive_in_background, NULL, error);
  return background_started;
}

// It waits either for work, or on our bell for peers.
static void rouse_background(void) {
  pthread_mutex_lock(&inbox_lock);
  pthread_cond_signal(&background_needed);
  pthread_mutex_unlock(&inbox_lock);
  control_wake_self();
}

bool engine_is_idle(void) { return atomic_load_explicit(&pending, memory_order_acquire) == 0; }

void engine_submit(struct request *request, bool background) {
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
    rouse_background();
  }
}

void engine_wait(struct request *request, engine_before_sleep *attend, void *context) {
  static uint64_t no_yields_until;
  if (!request->queued && !engine_is_idle()) {
    engine_submit(request, false);
  }
  struct request *direct = request->queued ? NULL : request;
  atomic_store_explicit(&script_drives, !direct, memory_order_relaxed);
  for (struct backoff backoff = {0}; !atomic_load_explicit(&request->done, memory_order_acquire);) {
    bool moved = advance(direct);
    if (!moved &&
        !backoff_pause(&backoff, direct ? &direct->queue->gate : NULL, &no_yields_until)) {
      const char *reason = attend(context);
      if (reason) {
        engine_cancel(request, reason);
      } else {
        moved = rest(request, direct);
      }
    }
    if (moved) {
      deadlock_note_moving();
      backoff_end(&backoff);
    }
  }
  if (!direct) {
    deadlock_note_moving();
    atomic_store(&script_drives, false);
    if (atomic_load(&pending) > 0 && background_started) {
      rouse_background();
    }
  }
}

// Fails the requests of a lane in turn, up to `last` or to the end. A request is advanced before it
// is failed, so that its peers hear of it through the gate.
static void cancel_in_queue(struct call_queue *queue, const struct request *last,
                            const char *reason) {
  pthread_mutex_lock(&driving);
  empty_inbox();
  for (bool advanced = false; last ? !atomic_load(&last->done) : !STAILQ_EMPTY(&queue->queue);
       advanced = !advanced) {
    if (!advanced) {
      advance_queue(queue);
    } else if (last && last->cause) {
      struct failure *failure = gate_new_failure(&queue->gate, last->cause->kind);
      failure_pass_on(failure, last->cause, control.self->rank);
      gate_fail(&queue->gate, failure);
    } else {
      gate_fail_here(&queue->gate, FAILURE_INTERRUPTED, reason);
    }
  }
  pthread_mutex_unlock(&driving);
}

RARE void engine_cancel(struct request *request, const char *reason) {
  if (atomic_load(&request->done)) { // its lane may be gone
    return;
  }
  if (!request->queued) {
    engine_submit(request, false);
  }
  cancel_in_queue(request->queue, request, reason);
  deadlock_note_moving();
}

static void cancel_all_in_queue(struct call_queue *queue, void *reason) {
  cancel_in_queue(queue, NULL, reason);
}

void engine_cancel_group(struct group *group, const char *reason) {
  group_each_queue(group, cancel_all_in_queue, (void *)reason);
}
