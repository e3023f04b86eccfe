// Connects a communicator, and gives the library its transfers. A library connects each algorithm
// and each peer at its first use, so any call may wait for peers on the host, and each is a
// blocking call.
#include "backend/stream/communicator.h"

#include "backend/translate.h"
#include "device/streams.h"

// The stream of all communicators whose library cannot overlap them. Only the launching thread uses
// it.
static void *common_stream;

struct communicator *communicator_new(const struct stream_adapter *adapter, int size, int member) {
  struct communicator *communicator = memory_zeroed(1, sizeof *communicator);
  communicator->adapter = adapter;
  communicator->handle = adapter->create(size, member);
  communicator->size = size;
  communicator->member = member;
  communicator->pieces = memory_zeroed((size_t)size, sizeof *communicator->pieces);
  return communicator;
}

static bool run_new_id(void *argument, struct error *error) {
  struct communicator *self = argument;
  return accelerator_enter(error) && self->adapter->new_id(self->id, error);
}

void communicator_make_id(struct communicator *communicator) {
  blocking_call_start(&communicator->blocking_call, run_new_id, communicator);
}

// The library allocates memory as it connects, and cannot make us give up our cache.
static bool run_connect(void *argument, struct error *error) {
  struct communicator *self = argument;
  if (!accelerator_enter(error)) {
    return false;
  }
  accelerator_empty_cache();
  communicator_enter_library();
  bool connected = self->adapter->connect(self->handle, self->id, error);
  communicator_leave_library();
  return connected;
}

void communicator_connect(struct communicator *communicator) {
  blocking_call_start(&communicator->blocking_call, run_connect, communicator);
}

static bool run_now(void *context, const struct operation *operation, struct error *error) {
  const struct communicator *self = context;
  return self->adapter->enqueue(self->handle, operation, self->stream, error) &&
         streams_await_without_timeout(self->stream, error);
}

static bool exchange_now(void *context, const char *input, char *output, const struct piece *pieces,
                         struct error *error) {
  const struct communicator *self = context;
  return self->adapter->exchange(self->handle, input, output, pieces, self->stream, error) &&
         streams_await_without_timeout(self->stream, error);
}

static bool reduces_nothing(enum pattern pattern, enum dtype dtype, enum op op) { return false; }

static bool enqueue_once(struct communicator *self, struct error *error) {
  const struct operation *operation = &self->operation;
  if (self->exchanges) {
    return self->adapter->exchange(self->handle, operation->input, operation->output, self->pieces,
                                   self->stream, error);
  }
  compose_reduces *reduces =
      dtype_is_common(operation->dtype) ? self->adapter->reduces : reduces_nothing;
  if (!compose_is_needed(reduces, operation)) {
    return self->adapter->enqueue(self->handle, operation, self->stream, error);
  }
  struct composer composer = {.device = accelerator_device(),
                              .size = self->size,
                              .member = self->member,
                              .divisor = self->size,
                              .reduces = reduces,
                              .context = self,
                              .run = run_now,
                              .exchange = exchange_now};
  return compose_run(&composer, operation, error);
}

// The timer starts after a small all_reduce, which ends on all members at about the same time. So
// the wait for the last member to launch is not counted.
static bool enqueue_timed(struct communicator *self, struct error *error) {
  bool ok = self->scratch.data || accelerator_allocate(&self->scratch, sizeof(int32_t), error);
  struct operation meeting = {PATTERN_ALL_REDUCE, self->scratch.data, self->scratch.data,
                              .count = 1,         .dtype = DTYPE_I32, .op = OP_SUM};
  ok = ok && self->adapter->enqueue(self->handle, &meeting, self->stream, error) &&
       streams_mark_timer(false, self->stream, error);
  struct operation first = self->operation;
  for (size_t i = 0; ok && i < self->repetition.count; i++) {
    size_t shift = self->repetition.stride * (i % self->repetition.positions);
    self->operation.input = first.input ? (const char *)first.input + shift : NULL;
    self->operation.output = first.output ? (char *)first.output + shift : NULL;
    ok = enqueue_once(self, error);
  }
  return ok && streams_mark_timer(true, self->stream, error);
}

// A call that is alone has nothing to overlap with, and follows its inputs on the main stream. It
// marks them only so that a timeout can tell whose device has not come to the call.
static bool choose_stream(struct communicator *self, struct error *error) {
  struct launch *launch = self->launch;
  if (launch->is_alone) {
    self->stream = accelerator_stream();
    return self->is_unchecked || streams_mark_main(&launch->inputs_ready, error);
  }
  void **stream =
      self->adapter->overlaps && self->adapter->overlaps() ? &self->own_stream : &common_stream;
  bool ok = streams_take(stream, error) &&
            (launch->has_inputs_marked || streams_mark_main(&launch->inputs_ready, error)) &&
            streams_order_after(*stream, launch->inputs_ready, error);
  self->stream = *stream;
  return ok;
}

static bool run_enqueue(void *argument, struct error *error) {
  struct communicator *self = argument;
  struct launch *launch = self->launch;
  if (!accelerator_enter(error) || !choose_stream(self, error)) {
    return false;
  }
  communicator_enter_library();
  bool ok = self->repetition.count > 0 ? enqueue_timed(self, error) : enqueue_once(self, error);
  communicator_leave_library();
  if (!streams_record(&launch->finished, self->stream, ok ? error : &(struct error){0})) {
    streams_give_back_event(&launch->finished);
    return false;
  }
  // A blocking call that returns early must still come before the script's later work.
  bool returns_early = self->is_unchecked && !launch->is_async && !launch->is_alone;
  return ok &&
         (!returns_early || streams_order_after(accelerator_stream(), launch->finished, error));
}

void communicator_enqueue(struct communicator *self, struct gate *gate,
                          const struct transfer *transfer) {
  self->exchanges =
      translate_transfer(transfer, self->size, self->member, &self->operation, self->pieces);
  if (gate->is_channel) { // Its member 0 sends, and its member 1 receives.
    self->exchanges = true;
    self->pieces[!self->member] = (struct piece){.send_bytes = transfer->input.bytes,
                                                 .receive_bytes = transfer->output.bytes};
  }
  self->launch = transfer->launch;
  self->repetition = transfer->repetition ? *transfer->repetition : (struct repetition){0};
  self->is_unchecked = gate->is_unchecked;
  blocking_call_offer(&self->blocking_call, run_enqueue, self, gate);
}
