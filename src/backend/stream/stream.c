// The phases of a transfer through a library that enqueues its work on a device's stream.
// backend/phases.h has the driver.
#include "backend/stream/stream.h"

// The gate whose transfer is using the collective stream. The launch locks alone do not protect the
// stream: when a gate fails, another member may release its locks before this rank has noticed.
static const struct gate *stream_user;

static struct communicator *communicator_of(const struct gate *gate) { return gate->device.state; }

static bool may_use_stream(struct gate *gate, struct transfer *transfer) {
  return phases_has_launch_locks(gate, transfer) && !stream_user;
}

static void claim_stream(struct gate *gate, struct transfer *transfer) { stream_user = gate; }

static bool must_connect(struct gate *gate, struct transfer *transfer) {
  return !communicator_of(gate)->handle;
}

// Member 0 makes a fresh id and broadcasts it. So every id serves one communicator, and the process
// that made the id lives as long as the communicator is of use.
static void begin_id_broadcast(struct gate *gate, struct transfer *transfer) {
  struct communicator *communicator = communicator_of(gate);
  struct span id = {communicator->id, communicator->adapter->id_bytes, DEVICE_NOT_SHARED};
  if (gate->member == 0) {
    communicator->id_transfer = (struct transfer){.pattern = PATTERN_BROADCAST, .input = id};
    struct error error;
    if (!accelerator_enter(&error) || !communicator->adapter->new_id(communicator->id, &error)) {
      gate_fail_here(gate, FAILURE_BACKEND, error.text);
    }
  } else {
    communicator->id_transfer = (struct transfer){.pattern = PATTERN_BROADCAST, .output = id};
  }
  if (!gate->failure) {
    backend_shm.start(gate, &communicator->id_transfer);
  }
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
  communicator_enqueue(communicator_of(gate), transfer);
}

static bool has_call_succeeded(struct gate *gate, struct transfer *transfer) {
  return blocking_call_has_succeeded(&communicator_of(gate)->blocking_call, gate);
}

static bool has_device_finished(struct gate *gate, struct transfer *transfer) {
  const struct communicator *communicator = communicator_of(gate);
  struct error error;
  bool done = false;
  // Check for an error last, since an error may be the reason why the stream has become idle.
  if (!accelerator_poll_collective(&done, &error) ||
      !communicator->adapter->check(communicator->handle, &error)) {
    gate_fail_unless_died(gate, error.text);
    return false;
  }
  return done;
}

static void release_stream(struct gate *gate, struct transfer *transfer) {
  stream_user = NULL;
  launch_lock_release(gate, gate->member);
  gate_publish(gate, 0, NULL);
}

static void abort_communicator(struct gate *gate, struct transfer *transfer) {
  communicator_abort(communicator_of(gate), stream_user == gate);
}

static const struct phase phases[] = {
    // The members compare their calls, and then wait until the stream is theirs on every device.
    {.is_done = phases_has_passed_gate},
    {.is_done = may_use_stream},
    {.begin = claim_stream},
    // A gate's first transfer makes its communicator.
    {.is_needed = must_connect,
     .begin = begin_id_broadcast,
     .is_done = has_id,
     .cancel = cancel_id_broadcast},
    {.is_needed = must_connect, .begin = begin_connect, .is_done = has_call_succeeded},
    // The library enqueues its work, and the device runs it.
    {.begin = begin_enqueue, .is_done = has_call_succeeded, .cancel = abort_communicator},
    {.is_done = has_device_finished, .cancel = abort_communicator},
    // The members meet once more. We abort here too, since a peer may still be in the library.
    {.begin = release_stream, .is_done = phases_has_passed_gate, .cancel = abort_communicator},
};

// The receiver, which is member 1, copies from the address that the sender has published.
static void copy_from_self(struct gate *gate, struct transfer *transfer) {
  if (gate->member == 1) {
    const char *input;
    memcpy(&input, gate_line(gate, 0)->payload, sizeof input);
    struct span output = transfer->output;
    struct error error;
    if (input != output.data && (!accelerator_copy(output.data, input, output.bytes, &error) ||
                                 !accelerator_synchronize(&error))) {
      gate_fail_here(gate, FAILURE_BACKEND, error.text);
    }
  }
  gate_publish(gate, 0, NULL);
}

// Both ends of a send to oneself are in this process, so it needs no library.
static const struct phase send_to_self_phases[] = {
    {.is_done = phases_has_passed_gate},
    {.begin = copy_from_self, .is_done = phases_has_passed_gate},
};

void stream_start(const struct stream_adapter *adapter, struct gate *gate,
                  struct transfer *transfer) {
  if (!gate->device.state) {
    gate->device = (struct gate_library_state){communicator_new(adapter, gate->size, gate->member),
                                               communicator_close};
  }
  if (gate_is_to_self(gate)) {
    phases_start(transfer, send_to_self_phases, LENGTH(send_to_self_phases));
  } else {
    phases_start(transfer, phases, LENGTH(phases));
  }
  memcpy(gate_next_payload(gate), &transfer->input.data, sizeof transfer->input.data);
  // The members meet even if a size exchange has just compared their calls, since one of them may
  // have found an error in the sizes.
  gate_publish(gate, 0, transfer->call);
}

void stream_cancel(struct gate *gate, struct transfer *transfer) {
  phases_cancel(gate, transfer);
  if (stream_user == gate) {
    stream_user = NULL;
  }
}

// The library's own thresholds are not ours to test, but our copies to and from the device have
// one.
int stream_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]) {
  bytes[0] = ACCELERATOR_STAGING_BYTES;
  return 1;
}
