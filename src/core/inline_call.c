// The script's side of an inline call, and the monitor.
#include "core/inline_call.h"

#include "base/clock.h"
#include "base/thread.h"

// The monitor looks at the call in progress this often, so that a call never has to wake it. It
// stops looking once the script has made no call for IDLE_LIMIT.
#define INTERVAL (20 * CLOCK_MILLISECOND)
#define IDLE_LIMIT CLOCK_SECOND
#define SLOW_CALL (5 * CLOCK_MILLISECOND)

// The monitor touches the request only under this lock, and while the request is `current`.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t call_began = PTHREAD_COND_INITIALIZER;
static struct request *current;
static inline_call_watch *current_watch;
static uint64_t began;
static bool has_monitor, is_monitor_idle;

static void watch_slow_call(void) {
  struct last_call *last_call = &control.self->last_call;
  last_call->inside = true;
  atomic_store(&last_call->waiting_since, current->waiting_since);
  uint32_t generation = control_prepare_sleep();
  uint64_t wake_at = current_watch(current);
  pthread_mutex_unlock(&lock);
  control_sleep(generation, wake_at);
  pthread_mutex_lock(&lock);
}

static void *monitor(void *unused) {
  pthread_mutex_lock(&lock);
  for (;;) {
    uint64_t lasted = clock_now() - began;
    if (current && !atomic_load(&current->done) && lasted >= SLOW_CALL) {
      watch_slow_call();
    } else if (!current && lasted >= IDLE_LIMIT) {
      is_monitor_idle = true;
      pthread_cond_wait(&call_began, &lock);
      is_monitor_idle = false;
    } else {
      pthread_mutex_unlock(&lock);
      nanosleep(&(struct timespec){.tv_nsec = INTERVAL}, NULL);
      pthread_mutex_lock(&lock);
    }
  }
  return NULL;
}

void inline_call_run(struct request *request, struct blocking_call *call,
                     inline_call_watch *watch) {
  struct error error;
  has_monitor = has_monitor || thread_start(monitor, NULL, &error);
  if (!has_monitor) {
    blocking_call_run_on_worker(call);
    return;
  }
  _Atomic uint64_t *waiting_since = &control.self->last_call.waiting_since;
  uint64_t waiting_before = atomic_load(waiting_since);
  pthread_mutex_lock(&lock);
  current = request;
  current_watch = watch;
  began = clock_now();
  request->waiting_since = request->waiting_since ? request->waiting_since : began;
  if (is_monitor_idle) {
    pthread_cond_signal(&call_began);
  }
  pthread_mutex_unlock(&lock);
  blocking_call_run_here(call);
  pthread_mutex_lock(&lock);
  current = NULL;
  atomic_store(waiting_since, waiting_before);
  pthread_mutex_unlock(&lock);
}
