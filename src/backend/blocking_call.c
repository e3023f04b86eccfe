// Runs a library call that may never return on a worker thread. A worker whose call has ended waits
// for another, since starting a thread costs more than a small transfer.
#include "backend/blocking_call.h"

#include <stdio.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"

// A worker that finds this many others idle ends.
#define IDLE_WORKER_LIMIT 4

struct worker {
  struct blocking_call *call; // NULL while the worker is idle
  pthread_cond_t has_call;
  SLIST_ENTRY(worker) next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t call_ended = PTHREAD_COND_INITIALIZER;
static SLIST_HEAD(, worker) idle_workers;
static int idle_count;

// Ends the worker's call, and waits for its next one. Returns NULL if the worker should end. The
// worker is idle before its call is seen to end, so that the caller's next call finds it.
static struct blocking_call *take_next_call(struct worker *worker, struct blocking_call *ended) {
  pthread_mutex_lock(&lock);
  worker->call = NULL;
  bool stays = idle_count < IDLE_WORKER_LIMIT;
  if (stays) {
    SLIST_INSERT_HEAD(&idle_workers, worker, next);
    idle_count++;
  }
  atomic_store(&ended->running, false);
  pthread_cond_broadcast(&call_ended);
  pthread_mutex_unlock(&lock);
  control_wake_self();
  pthread_mutex_lock(&lock);
  while (stays && !worker->call) {
    pthread_cond_wait(&worker->has_call, &lock);
  }
  struct blocking_call *call = worker->call;
  pthread_mutex_unlock(&lock);
  return call;
}

static void *work(void *first_call) {
  struct worker worker = {.has_call = PTHREAD_COND_INITIALIZER};
  for (struct blocking_call *call = first_call; call; call = take_next_call(&worker, call)) {
    call->succeeded = call->body(call->argument, &call->error);
  }
  pthread_cond_destroy(&worker.has_call);
  return NULL;
}

void blocking_call_start(struct blocking_call *call, bool (*body)(void *, struct error *),
                         void *argument) {
  *call = (struct blocking_call){.body = body, .argument = argument, .running = true};
  blocking_call_run_on_worker(call);
}

void blocking_call_offer(struct blocking_call *call, bool (*body)(void *, struct error *),
                         void *argument, struct gate *gate) {
  *call = (struct blocking_call){.body = body, .argument = argument, .running = true};
  gate->offered_call = call;
}

void blocking_call_run_here(struct blocking_call *call) {
  call->succeeded = call->body(call->argument, &call->error);
  pthread_mutex_lock(&lock);
  atomic_store(&call->running, false);
  pthread_cond_broadcast(&call_ended);
  pthread_mutex_unlock(&lock);
  control_wake_self();
}

void blocking_call_run_on_worker(struct blocking_call *call) {
  pthread_mutex_lock(&lock);
  struct worker *worker = SLIST_FIRST(&idle_workers);
  if (worker) {
    SLIST_REMOVE_HEAD(&idle_workers, next);
    idle_count--;
    worker->call = call;
    pthread_cond_signal(&worker->has_call);
  }
  pthread_mutex_unlock(&lock);
  if (!worker && !thread_start(work, call, &call->error)) {
    atomic_store(&call->running, false);
  }
}

void blocking_call_join(struct blocking_call *call) {
  pthread_mutex_lock(&lock);
  while (atomic_load(&call->running)) {
    pthread_cond_wait(&call_ended, &lock);
  }
  pthread_mutex_unlock(&lock);
}

bool blocking_call_wait(struct blocking_call *call, uint64_t deadline) {
  for (;;) {
    uint32_t generation = control_prepare_sleep();
    bool ended = !atomic_load(&call->running);
    if (ended || clock_now() >= deadline) {
      return ended;
    }
    control_sleep(generation, deadline);
  }
}

bool blocking_call_has_succeeded(struct blocking_call *call, struct gate *gate) {
  if (atomic_load(&call->running)) {
    return false;
  }
  if (!call->succeeded) {
    gate_note_error(gate, call->error.text, false);
  }
  return call->succeeded;
}

static void (*report_before_end)(const struct gate *gate);

void blocking_call_on_abort(void (*report)(const struct gate *gate)) { report_before_end = report; }

_Noreturn void blocking_call_abort_process(const struct gate *gate) {
  (void)fprintf(stderr,
                "distrun: rank %d ends, since its failed collective could not be aborted "
                "within the grace period\n",
                control.self->rank);
  (void)fflush(stdout);
  if (report_before_end) {
    report_before_end(gate);
  }
  _exit(1);
}
