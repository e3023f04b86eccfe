// Aborts and closes communicators, on worker threads. Aborting one may wait for the whole device,
// and so for another one that is stuck. Therefore no abort waits for another to end before it
// begins.
#include <stdlib.h>

#include "backend/stream/communicator.h"
#include "base/clock.h"
#include "device/streams.h"

// How long others wait for a communicator to close. NCCL's threads take up to half a second to
// notice. But closing may also wait for peers that are still at work, and those peers may be
// waiting for us.
#define CLOSE_TIMEOUT (1500 * CLOCK_MILLISECOND)

static pthread_mutex_t closing_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, communicator) closing;

// NCCL does not promise that two communicators of one device can be used by two threads at once.
static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
static int users, closers;
static uint64_t closers_deadline;

// Takes the lock once `others` is 0, or at the deadline.
static void lock_when_none(const int *others, const uint64_t *deadline) {
  pthread_mutex_lock(&library_lock);
  while (*others > 0 && clock_now() < *deadline) {
    pthread_mutex_unlock(&library_lock);
    nanosleep(&(struct timespec){.tv_nsec = 200 * CLOCK_MICROSECOND}, NULL);
    pthread_mutex_lock(&library_lock);
  }
}

void communicator_enter_library(void) {
  lock_when_none(&closers, &closers_deadline);
  users++;
  pthread_mutex_unlock(&library_lock);
}

static void count_down(int *count) {
  pthread_mutex_lock(&library_lock);
  --*count;
  pthread_mutex_unlock(&library_lock);
}

void communicator_leave_library(void) { count_down(&users); }

static bool run_close(void *argument, struct error *error) {
  struct communicator *self = argument;
  lock_when_none(&users, &(uint64_t){clock_now() + CLOSE_TIMEOUT});
  closers++;
  closers_deadline = clock_now() + CLOSE_TIMEOUT;
  pthread_mutex_unlock(&library_lock);
  if (accelerator_enter(error)) {
    self->adapter->close(self->handle, false);
  }
  count_down(&closers);
  return true;
}

// Aborting frees what a thread that is still inside a call uses, so that call must end first.
static bool run_abort(void *argument, struct error *error) {
  struct communicator *self = argument;
  bool has_device = accelerator_enter(error);
  if (atomic_load(&self->blocking_call.running) && self->adapter->interrupt) {
    self->adapter->interrupt(self->handle);
  }
  blocking_call_join(&self->blocking_call);
  if (has_device) {
    self->adapter->close(self->handle, true);
  }
  return true;
}

void communicator_abort(struct communicator *self) {
  if (!self->is_aborted) {
    self->is_aborted = true;
    self->abort_deadline = clock_add(clock_now(), control.shared->grace);
    blocking_call_start(&self->end_call, run_abort, self);
  }
}

// If a library can abort, it does so on the members that were only waiting.
static void blame_self_if_stuck(const struct communicator *self, struct gate *gate) {
  struct failure *shared = gate->failure;
  if (self->adapter->interrupt && shared->kind == FAILURE_TIMEOUT &&
      failure_has(shared, FAILURE_CULPRITS, control.self->rank)) {
    gate->failure = gate_new_failure(gate, FAILURE_TIMEOUT);
    gate->failure->seconds = shared->seconds;
    failure_blame(gate->failure, control.self->rank);
    free(shared);
  }
}

// A communicator that has not connected has never seen a tensor. It is left to its threads.
bool communicator_has_stopped(struct communicator *self, struct gate *gate,
                              const struct launch *launch) {
  if (!self->is_aborted || !self->is_connected) {
    return true;
  }
  bool has_stopped = !atomic_load(&self->end_call.running) && self->end_call.succeeded;
  if (has_stopped && launch->finished &&
      !streams_poll_event(launch->finished, &has_stopped, &(struct error){0})) {
    has_stopped = true; // The device has failed as a whole.
  }
  if (!has_stopped && clock_now() >= self->abort_deadline) {
    blame_self_if_stuck(self, gate);
    blocking_call_abort_process(gate);
  }
  return has_stopped;
}

// Frees the communicators that have closed by `deadline`, and returns whether that was all of them.
static bool reap(uint64_t deadline) {
  pthread_mutex_lock(&closing_lock);
  for (struct communicator *self = LIST_FIRST(&closing), *next; self; self = next) {
    next = LIST_NEXT(self, closing);
    if (blocking_call_wait(&self->end_call, self->is_aborted ? 0 : deadline) &&
        !atomic_load(&self->blocking_call.running)) {
      LIST_REMOVE(self, closing);
      streams_give_back(&self->own_stream);
      if (self->scratch.data) {
        accelerator_release(&self->scratch);
      }
      free(self->pieces);
      free(self);
    }
  }
  bool none_left = LIST_EMPTY(&closing);
  pthread_mutex_unlock(&closing_lock);
  return none_left;
}

void communicator_close(void *communicator) {
  struct communicator *self = communicator;
  if (!self->is_aborted) {
    blocking_call_start(&self->end_call, run_close, self);
  }
  pthread_mutex_lock(&closing_lock);
  LIST_INSERT_HEAD(&closing, self, closing);
  pthread_mutex_unlock(&closing_lock);
  reap(0);
}

bool communicator_finish_all(void) { return reap(clock_now() + CLOSE_TIMEOUT); }
