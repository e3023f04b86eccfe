// The phases of a transfer through a library that enqueues its work on a device's stream.
// backend/phases.h has the driver.
#include "backend/stream/stream.h"

#include "device/streams.h"

// An unchecked call waits while the device has this many operations unfinished.
#define UNFINISHED_LIMIT 4096

static struct communicator *communicator_of(const struct gate *gate) { return gate->device.state; }

static void note_error(struct gate *gate, const struct error *error) {
  const struct communicator *self = communicator_of(gate);
  gate_note_error(gate, error->text,
                  self->adapter->suspects_peer && self->adapter->suspects_peer(self->handle));
}

// A communicator is aborted only after its gate has failed, though perhaps at a later call.
static bool is_aborted(struct gate *gate) {
  if (communicator_of(gate)->is_aborted && !gate->failure) {
    gate->failure = gate_read_posted_failure(gate);
  }
  return communicator_of(gate)->is_aborted;
}

// The watchdog notes the stage of an unchecked call, once the calls before it have ended.
static void note_stage(const struct gate *gate, enum gate_stage stage) {
  if (!gate->is_unchecked) {
    gate_note_stage(gate, stage);
  }
}

static bool has_call_succeeded(struct gate *gate, struct transfer *transfer) {
  const struct communicator *self = communicator_of(gate);
  const struct blocking_call *call = &self->blocking_call;
  if (is_aborted(gate)) {
    return false;
  }
  if (atomic_load(&call->running)) {
    bool is_polling = self->adapter->is_polling && self->adapter->is_polling(self->handle);
    note_stage(gate, (self->is_connected ? GATE_LAUNCHING : GATE_CONNECTING) + is_polling);
    return false;
  }
  if (!call->succeeded) {
    note_error(gate, &call->error);
  }
  return call->succeeded;
}

// A rank's sends and receives are often waiting for each other's peers, so none makes a promise
// unless it is alone.
static bool has_published(struct gate *gate, struct transfer *transfer) {
  const struct launch *launch = transfer->launch;
  uint32_t flags;
  if (!launch_order_is_next(launch) ||
      !launch_order_offer(phases_turn(transfer), !gate->is_channel || launch->is_alone, &flags)) {
    return false;
  }
  // The members meet even if a size exchange has just compared their calls, since one of them may
  // have found an error in the sizes.
  gate_publish(gate, flags, transfer->call);
  return true;
}

static bool must_connect(struct gate *gate, struct transfer *transfer) {
  return !communicator_of(gate)->is_connected;
}

// Member 0 makes a fresh id and broadcasts it. So every id serves one communicator, and the process
// that made the id lives as long as the communicator is of use.
static bool must_make_id(struct gate *gate, struct transfer *transfer) {
  return must_connect(gate, transfer) && gate->member == 0;
}

static void begin_id(struct gate *gate, struct transfer *transfer) {
  communicator_make_id(communicator_of(gate));
}

static void begin_id_broadcast(struct gate *gate, struct transfer *transfer) {
  struct communicator *communicator = communicator_of(gate);
  struct span id = {communicator->id, communicator->adapter->id_bytes, DEVICE_NOT_SHARED};
  communicator->id_transfer = (struct transfer){.pattern = PATTERN_BROADCAST};
  *(gate->member == 0 ? &communicator->id_transfer.input : &communicator->id_transfer.output) = id;
  backend_shm.start(gate, &communicator->id_transfer);
}

static bool has_id_made(struct gate *gate, struct transfer *transfer) {
  const struct blocking_call *call = &communicator_of(gate)->blocking_call;
  bool has_ended = !atomic_load(&call->running);
  if (has_ended && !call->succeeded) {
    gate_fail_here(gate, FAILURE_BACKEND, call->error.text);
  }
  return has_ended && call->succeeded;
}

static bool has_id(struct gate *gate, struct transfer *transfer) {
  return backend_shm.poll(gate, &communicator_of(gate)->id_transfer) == PROGRESS_DONE;
}

static void cancel_id_broadcast(struct gate *gate, struct transfer *transfer) {
  backend_shm.cancel(gate, &communicator_of(gate)->id_transfer);
}

static void begin_connect(struct gate *gate, struct transfer *transfer) {
  communicator_connect(communicator_of(gate));
}

static void begin_enqueue(struct gate *gate, struct transfer *transfer) {
  if (!is_aborted(gate)) {
    communicator_of(gate)->is_connected = true;
    communicator_enqueue(communicator_of(gate), gate, transfer);
  }
}

static void note_launch(struct gate *gate, struct transfer *transfer) {
  note_stage(gate, GATE_LAUNCHED);
  transfer->launch->is_unfinished = true;
  launch_order_count_unfinished(1);
  launch_order_withdraw(transfer->launch);
  launch_order_release(phases_turn(transfer));
}

static void note_end(struct launch *launch) {
  if (launch->is_unfinished) {
    launch->is_unfinished = false;
    launch_order_count_unfinished(-1);
  }
}

// This looks for an error last, since an error may be the reason why the operation has ended.
static bool has_device_finished(struct gate *gate, struct transfer *transfer) {
  const struct communicator *communicator = communicator_of(gate);
  struct error error;
  bool done = false;
  if (is_aborted(gate)) {
    return false;
  }
  bool is_in_use = atomic_load(&communicator->blocking_call.running); // by a later call
  if (!streams_poll_event(transfer->launch->finished, &done, &error) ||
      (!is_in_use && !communicator->adapter->check(communicator->handle, &error))) {
    note_error(gate, &error);
    return false;
  }
  return done;
}

static bool has_inputs(struct gate *gate, struct transfer *transfer) {
  void *event = transfer->launch->inputs_ready;
  struct error error;
  bool is_ready = !event;
  if (event && !streams_poll_event(event, &is_ready, &error)) {
    gate_fail_unless_died(gate, error.text);
  }
  return is_ready;
}

static void note_running(struct gate *gate, struct transfer *transfer) {
  gate_note_stage(gate, GATE_RUNNING);
}

static void publish_end(struct gate *gate, struct transfer *transfer) {
  note_end(transfer->launch);
  gate_publish(gate, 0, NULL);
}

static void abort_communicator(struct gate *gate, struct transfer *transfer) {
  communicator_abort(communicator_of(gate));
}

static const struct phase phases[] = {
    // The members compare their calls, and agree on when to launch.
    {.is_done = has_published},
    {.is_done = phases_has_passed_gate},
    {.is_done = phases_has_turn},
    // A gate's first transfer makes its communicator.
    {.is_needed = must_make_id,
     .begin = begin_id,
     .is_done = has_id_made,
     .cancel = abort_communicator},
    {.is_needed = must_connect,
     .begin = begin_id_broadcast,
     .is_done = has_id,
     .cancel = cancel_id_broadcast},
    {.is_needed = must_connect,
     .begin = begin_connect,
     .is_done = has_call_succeeded,
     .cancel = abort_communicator},
    // The library enqueues its work, and the device runs it.
    {.begin = begin_enqueue, .is_done = has_call_succeeded, .cancel = abort_communicator},
    {.begin = note_launch, .is_done = has_inputs, .cancel = abort_communicator},
    {.begin = note_running, .is_done = has_device_finished, .cancel = abort_communicator},
    // The members meet once more. We abort here too, since a peer may still be in the library.
    {.begin = publish_end, .is_done = phases_has_passed_gate, .cancel = abort_communicator},
};

static bool may_launch_unchecked(struct gate *gate, struct transfer *transfer) {
  return !gate_has_failed(gate) && launch_order_is_next(transfer->launch) &&
         launch_order_unfinished() < UNFINISHED_LIMIT;
}

static void begin_unchecked(struct gate *gate, struct transfer *transfer) {
  gate_skip(gate);
  begin_enqueue(gate, transfer);
}

static void leave_in_flight(struct gate *gate, struct transfer *transfer) {
  note_launch(gate, transfer);
  gate->is_unchecked = false;
  transfer->launch->is_in_flight = true;
}

static const struct phase unchecked_phases[] = {
    {.is_done = may_launch_unchecked},
    {.begin = begin_unchecked, .is_done = has_call_succeeded, .cancel = abort_communicator},
    {.begin = leave_in_flight},
};

// Another member may have given the call the output of an earlier call that has failed. And a
// member that aborts because of a later call may leave this one unfinished here.
static bool has_ended_well(struct gate *view, struct transfer *transfer) {
  if (has_device_finished(view, transfer)) {
    return !gate_has_failed(view);
  }
  if (!view->failure && atomic_load(&view->area->failed_at)) {
    view->failure = gate_read_posted_failure(view);
  }
  return false;
}

static void finish_in_flight(struct gate *view, struct transfer *transfer) {
  gate_finish_unchecked(view);
}

static const struct phase in_flight_phases[] = {
    {.is_done = has_ended_well, .cancel = abort_communicator},
    {.begin = finish_in_flight},
};

// The receiver, which is member 1, copies from the address that the sender has published.
static void copy_from_self(struct gate *gate, struct transfer *transfer) {
  if (gate->member == 1) {
    const char *input;
    memcpy(&input, gate_line(gate, 0)->payload, sizeof input);
    struct span output = transfer->output;
    struct error error;
    if (input != output.data && (!accelerator_copy(output.data, input, output.bytes, &error) ||
                                 !streams_mark_main(&transfer->launch->inputs_ready, &error))) {
      gate_fail_here(gate, FAILURE_BACKEND, error.text);
    }
  }
}

// Both ends of a send to oneself are in this process, so it needs no library.
static const struct phase send_to_self_phases[] = {
    {.is_done = phases_has_passed_gate},
    {.begin = copy_from_self, .is_done = has_inputs},
    {.begin = publish_end, .is_done = phases_has_passed_gate},
};

void stream_issue(struct launch *launch) {
  if (control.shared->call_logs) {
    launch_order_issue(launch);
  }
  // After an error the launch tries again, and then reports it.
  launch->has_inputs_marked = launch->has_inputs_marked && !launch->is_alone &&
                              streams_mark_main(&launch->inputs_ready, &(struct error){0});
}

void stream_retire(struct launch *launch) {
  note_end(launch);
  launch_order_withdraw(launch);
  streams_give_back_event(&launch->inputs_ready);
  streams_give_back_event(&launch->finished);
}

void stream_start(const struct stream_adapter *adapter, struct gate *gate,
                  struct transfer *transfer) {
  if (!gate->device.state) {
    gate->device = (struct gate_library_state){communicator_new(adapter, gate->size, gate->member),
                                               communicator_close};
  }
  if (gate_is_to_self(gate)) {
    phases_start(transfer, send_to_self_phases, LENGTH(send_to_self_phases));
    memcpy(gate_next_payload(gate), &transfer->input.data, sizeof transfer->input.data);
    gate_publish(gate, 0, transfer->call);
  } else if (communicator_of(gate)->is_connected && gate_may_skip(gate) && transfer->call &&
             !transfer->repetition) {
    phases_start(transfer, unchecked_phases, LENGTH(unchecked_phases));
  } else {
    phases_start(transfer, phases, LENGTH(phases));
  }
}

void stream_watch(struct gate *view, struct transfer *transfer) {
  phases_switch(transfer, in_flight_phases, LENGTH(in_flight_phases));
}

// The turn is kept until then, since the library may still be launching.
bool stream_has_stopped(struct gate *gate, struct transfer *transfer) {
  bool has_stopped = communicator_has_stopped(communicator_of(gate), gate, transfer->launch);
  if (has_stopped) {
    launch_order_release(phases_turn(transfer));
  }
  return has_stopped;
}

// The library's own thresholds are not ours to test, but our copies to and from the device have
// one.
int stream_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]) {
  bytes[0] = ACCELERATOR_STAGING_BYTES;
  return 1;
}
