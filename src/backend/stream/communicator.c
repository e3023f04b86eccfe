// The library's communicator for one gate. Communicators are blocking, since NCCL's non-blocking
// ones start a thread for every operation. Instead, the calls that may wait for peers on the host
// run on a thread of ours, as blocking calls.
#include "backend/stream/communicator.h"

#include <stdlib.h>

#include "backend/translate.h"
#include "base/clock.h"

// How long a process that ends waits for its communicators to close. It is short, because closing
// may wait for peers that are still at work, and those peers may be waiting to hear that we ended.
#define CLOSE_AT_EXIT (500 * CLOCK_MILLISECOND)

static pthread_mutex_t closing_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, communicator) closing;

struct communicator *communicator_new(const struct stream_adapter *adapter, int size, int member) {
  struct communicator *communicator = memory_zeroed(1, sizeof *communicator);
  communicator->adapter = adapter;
  communicator->size = size;
  communicator->member = member;
  communicator->pieces = memory_zeroed((size_t)size, sizeof *communicator->pieces);
  return communicator;
}

static bool run_connect(void *argument, struct error *error) {
  struct communicator *self = argument;
  return accelerator_enter(error) &&
         self->adapter->connect(&self->handle, self->id, self->size, self->member, error);
}

void communicator_connect(struct communicator *communicator) {
  blocking_call_start(&communicator->blocking_call, run_connect, communicator);
}

static bool run_now(void *context, const struct operation *operation, struct error *error) {
  const struct communicator *self = context;
  return self->adapter->enqueue(self->handle, operation, self->stream, error) &&
         accelerator_synchronize_collective(error);
}

static bool exchange_now(void *context, const char *input, char *output, const struct piece *pieces,
                         struct error *error) {
  const struct communicator *self = context;
  return self->adapter->exchange(self->handle, input, output, pieces, self->size, self->stream,
                                 error) &&
         accelerator_synchronize_collective(error);
}

static bool is_composed(const struct communicator *self) {
  return !self->exchanges && compose_is_needed(self->adapter->reduces, &self->operation);
}

static bool enqueue_once(struct communicator *self, struct error *error) {
  const struct operation *operation = &self->operation;
  if (is_composed(self)) {
    struct composer composer = {.device = accelerator_device(),
                                .size = self->size,
                                .member = self->member,
                                .divisor = self->size,
                                .reduces = self->adapter->reduces,
                                .context = self,
                                .run = run_now,
                                .exchange = exchange_now};
    return compose_run(&composer, operation, error);
  }
  if (self->exchanges) {
    return self->adapter->exchange(self->handle, operation->input, operation->output, self->pieces,
                                   self->size, self->stream, error);
  }
  return self->adapter->enqueue(self->handle, operation, self->stream, error);
}

static bool run_enqueue(void *argument, struct error *error) {
  struct communicator *self = argument;
  if (self->repeats == 0) {
    return accelerator_enter(error) && enqueue_once(self, error);
  }
  bool ok = accelerator_enter(error) && accelerator_mark_timer(false, error);
  for (size_t i = 0; ok && i < self->repeats; i++) {
    ok = enqueue_once(self, error);
  }
  return ok && accelerator_mark_timer(true, error);
}

// A library connects to peers when it first needs to, and it chooses its algorithm by the size. So
// a call can block on the host only if it is the first of its pattern and size, or if its peers
// vary from call to call. A composed call always blocks.
static bool may_block(struct communicator *self, const struct transfer *transfer) {
  size_t bytes = self->operation.count * dtype_size(self->operation.dtype);
  uint64_t size_bit = UINT64_C(1) << (bytes ? 64 - __builtin_clzl(bytes) : 0);
  bool is_first = !(self->sizes_seen[transfer->pattern] & size_bit);
  if (!transfer->pieces) {
    self->sizes_seen[transfer->pattern] |= size_bit;
  }
  return is_first || is_composed(self) ||
         (self->exchanges && (transfer->pieces || transfer->pattern != PATTERN_ALL_TO_ALL));
}

void communicator_enqueue(struct communicator *self, const struct transfer *transfer) {
  struct blocking_call *blocking_call = &self->blocking_call;
  self->exchanges =
      translate_transfer(transfer, self->size, self->member, &self->operation, self->pieces);
  self->repeats = transfer->repeats;
  if (!accelerator_begin_collective(&self->stream, &blocking_call->error)) {
    blocking_call->succeeded = false;
  } else if (may_block(self, transfer) || self->repeats > 1) {
    // Many repeats may fill the library's queue, and then enqueuing blocks too.
    blocking_call_start(blocking_call, run_enqueue, self);
  } else {
    blocking_call->succeeded = run_enqueue(self, &blocking_call->error);
  }
}

static bool run_abort(void *argument, struct error *error) {
  struct communicator *self = argument;
  if (accelerator_enter(error)) {
    self->adapter->close(self->handle, true);
  }
  self->handle = NULL;
  bool idle = !self->has_stream;
  while (accelerator_poll_collective(&idle, error) && !idle) {
    nanosleep(&(struct timespec){.tv_nsec = 100 * CLOCK_MICROSECOND}, NULL);
  }
  return true;
}

void communicator_abort(struct communicator *self, bool has_stream) {
  self->has_stream = has_stream;
  uint64_t deadline = clock_add(clock_now(), control.shared->grace);
  // Aborting frees what a thread that is still inside a call uses, so that call must end first.
  if (blocking_call_wait(&self->blocking_call, deadline)) {
    blocking_call_start(&self->blocking_call, run_abort, self);
  }
  if (!blocking_call_wait(&self->blocking_call, deadline) || !self->blocking_call.succeeded) {
    blocking_call_abort_process();
  }
}

static bool run_close(void *argument, struct error *error) {
  struct communicator *self = argument;
  if (accelerator_enter(error)) {
    self->adapter->close(self->handle, false);
  }
  return true;
}

// Frees the communicators that have closed by `deadline`, and returns whether that was all of them.
static bool reap(uint64_t deadline) {
  pthread_mutex_lock(&closing_lock);
  for (struct communicator *self = LIST_FIRST(&closing), *next; self; self = next) {
    next = LIST_NEXT(self, closing);
    if (blocking_call_wait(&self->blocking_call, deadline)) {
      LIST_REMOVE(self, closing);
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
  if (!self) {
    return;
  }
  // A communicator may still be connecting, to a peer that will never come. It is left to its
  // thread.
  if (!atomic_load(&self->blocking_call.running) && self->handle) {
    blocking_call_start(&self->blocking_call, run_close, self);
  }
  pthread_mutex_lock(&closing_lock);
  LIST_INSERT_HEAD(&closing, self, closing);
  pthread_mutex_unlock(&closing_lock);
  reap(0);
}

bool communicator_finish_all(void) { return reap(clock_now() + CLOSE_AT_EXIT); }
