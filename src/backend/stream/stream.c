// A transfer through a library on the device. The library is entered only once every member is
// known to be there with the same call, so a mismatch, a deadlock or a late rank never happens
// inside it.
#include "backend/stream/stream.h"

#include "backend/launch_order.h"
#include "backend/stream/communicator.h"

enum phase {
  PHASE_GATE, // the members compare their calls
  PHASE_TAKING_TURNS,
  PHASE_SHARING_ID, // these two only in a gate's first transfer
  PHASE_CONNECTING,
  PHASE_ENQUEUING,
  PHASE_RUNNING,
  PHASE_CLOSING, // so that any member that ends before this is known to have failed
};

struct state {
  enum phase phase;
  struct launch_lock_state turns;
};

// The gate whose transfer has the collective stream. Turns alone would do, but for a gate that has
// failed on another member, who gave its turns back, before this rank has noticed.
static const struct gate *stream_user;

static struct state *state_of(struct transfer *transfer) { return (struct state *)transfer->state; }

void stream_start(const struct stream_adapter *adapter, struct gate *gate,
                  struct transfer *transfer) {
  if (!gate->device.state) {
    gate->device = (struct gate_extra){communicator_new(adapter, gate->size, gate->member),
                                       communicator_close};
  }
  *state_of(transfer) = (struct state){PHASE_GATE};
  memcpy(gate_next_payload(gate), &transfer->input.data, sizeof transfer->input.data);
  // A member may have found the terms wrong, so even after those they meet once more.
  gate_publish(gate, 0, transfer->call);
}

// Every id serves one communicator, and its maker stays alive as a member.
static void share_id(struct gate *gate, struct communicator *communicator) {
  struct error error;
  if (gate->member == 0 &&
      (!accelerator_enter(&error) || !communicator->adapter->new_id(communicator->id, &error))) {
    gate_fail_here(gate, FAILURE_BACKEND, error.text);
  }
  struct span id = {communicator->id, communicator->adapter->id_bytes, DEVICE_NOT_SHARED};
  struct transfer *transfer = &communicator->id_transfer;
  *transfer = (struct transfer){.pattern = PATTERN_BROADCAST};
  *(gate->member == 0 ? &transfer->input : &transfer->output) = id;
  if (!gate->failure) {
    backend_shm.start(gate, transfer);
  }
}

static bool has_run(struct gate *gate, struct communicator *communicator) {
  const struct stream_adapter *adapter = communicator->adapter;
  struct error error;
  bool done = false;
  // In this order, since an error may end the device's work early.
  if (!accelerator_poll_collective(&done, &error) ||
      !adapter->check(communicator->handle, &error)) {
    gate_fail_unless_died(gate, error.text);
    return false;
  }
  return done;
}

// Whether the phase is over.
static bool has_passed(struct gate *gate, struct state *state, struct communicator *communicator) {
  switch (state->phase) {
  case PHASE_TAKING_TURNS:
    return launch_lock_acquire(gate, &state->turns) && !stream_user;
  case PHASE_SHARING_ID:
    return backend_shm.poll(gate, &communicator->id_transfer) == PROGRESS_DONE;
  case PHASE_CONNECTING:
  case PHASE_ENQUEUING:
    return blocking_call_has_succeeded(&communicator->blocking_call, gate);
  case PHASE_RUNNING:
    return has_run(gate, communicator);
  default:
    return gate_poll(gate);
  }
}

// Both ends of a send to oneself are in this process, which needs no library.
static void copy_from_self(struct gate *gate, struct span output) {
  const char *input;
  memcpy(&input, gate_line(gate, 0)->payload, sizeof input);
  struct error error;
  if (input != output.data && (!accelerator_copy(output.data, input, output.bytes, &error) ||
                               !accelerator_synchronize(&error))) {
    gate_fail_here(gate, FAILURE_BACKEND, error.text);
  }
}

static void begin_next_phase(struct gate *gate, struct transfer *transfer) {
  struct state *state = state_of(transfer);
  struct communicator *communicator = gate->device.state;
  if (gate_is_to_self(gate)) {
    if (gate->member == 1) {
      copy_from_self(gate, transfer->output);
    }
    state->phase = PHASE_CLOSING;
    gate_publish(gate, 0, NULL);
    return;
  }
  bool skips = state->phase == PHASE_TAKING_TURNS && communicator->handle;
  state->phase = skips ? PHASE_ENQUEUING : state->phase + 1;
  if (state->phase == PHASE_CLOSING) {
    stream_user = NULL;
    launch_lock_release(gate, gate->member);
  } else if (state->phase > PHASE_TAKING_TURNS) {
    stream_user = gate;
  }
  if (state->phase == PHASE_CLOSING) {
    gate_publish(gate, 0, NULL);
  } else if (state->phase == PHASE_SHARING_ID) {
    share_id(gate, communicator);
  } else if (state->phase == PHASE_CONNECTING) {
    communicator_connect(communicator);
  } else if (state->phase == PHASE_ENQUEUING) {
    communicator_enqueue(communicator, transfer);
  }
}

enum progress stream_poll(struct gate *gate, struct transfer *transfer) {
  struct state *state = state_of(transfer);
  enum progress progress = PROGRESS_NONE;
  uint32_t sync_seq = gate->sync_seq;
  while (progress != PROGRESS_DONE && !gate->failure &&
         has_passed(gate, state, gate->device.state)) {
    progress = state->phase == PHASE_CLOSING ? PROGRESS_DONE : PROGRESS_SOME;
    if (progress != PROGRESS_DONE) {
      begin_next_phase(gate, transfer);
    }
  }
  gate->busy = progress != PROGRESS_DONE && !gate->waiting;
  return progress == PROGRESS_NONE && gate->sync_seq != sync_seq ? PROGRESS_SOME : progress;
}

void stream_cancel(struct gate *gate, struct transfer *transfer) {
  enum phase phase = state_of(transfer)->phase;
  struct communicator *communicator = gate->device.state;
  if (phase == PHASE_SHARING_ID) {
    backend_shm.cancel(gate, &communicator->id_transfer);
  } else if (phase >= PHASE_ENQUEUING &&
             !gate_is_to_self(gate)) { // even if we are through, a peer may not be
    communicator_abort(communicator, stream_user == gate);
  }
  stream_user = stream_user == gate ? NULL : stream_user;
  gate->busy = false;
  launch_lock_release_all(gate);
}

// A library's own choices are not ours to test, but the copies to and from the device are.
int stream_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]) {
  bytes[0] = ACCELERATOR_STAGING_BYTES;
  return 1;
}
