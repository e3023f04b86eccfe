// A transfer on a device, as a transfer of copies on the host.
#include "backend/staged.h"

#include <stdlib.h>

#include "backend/select.h"
#include "device/accelerator.h"

struct staged {
  const struct backend *backend; // NULL unless `on_host` has been started
  struct transfer on_host;
  struct allocation input, output;
};

static struct staged **staged_of(struct transfer *transfer) {
  return (struct staged **)transfer->state;
}

// Gives a span that has data its place on the host.
static bool stage(struct span *span, struct allocation *allocation, struct error *error) {
  if (span->data && !device_cpu.allocate(allocation, span->bytes, error)) {
    return false;
  }
  *span =
      span->data ? (struct span){allocation->data, span->bytes, allocation->heap_offset} : *span;
  return true;
}

static void free_staged(struct transfer *transfer) {
  struct staged *self = *staged_of(transfer);
  if (self && self->input.data) {
    device_cpu.release(&self->input);
  }
  if (self && self->output.data) {
    device_cpu.release(&self->output);
  }
  free(self);
  *staged_of(transfer) = NULL;
}

void staged_start(const struct backend *on_host, struct gate *gate, struct transfer *transfer) {
  struct staged *self = *staged_of(transfer) = memory_zeroed(1, sizeof *self);
  self->on_host = *transfer;
  struct error error;
  if (!stage(&self->on_host.input, &self->input, &error) ||
      !stage(&self->on_host.output, &self->output, &error) ||
      !accelerator_download(self->input.data, transfer->input.data, transfer->input.bytes,
                            &error)) {
    gate_fail_here(gate, FAILURE_BACKEND, error.text);
    return;
  }
  self->backend = backend_select(on_host, gate, gate->call.name, &device_cpu, &self->on_host);
  self->backend->start(gate, &self->on_host);
}

enum progress staged_poll(struct gate *gate, struct transfer *transfer) {
  struct staged *self = *staged_of(transfer);
  enum progress progress =
      self->backend ? self->backend->poll(gate, &self->on_host) : PROGRESS_NONE;
  if (progress == PROGRESS_DONE) {
    struct error error;
    if (!accelerator_upload(transfer->output.data, self->output.data, transfer->output.bytes,
                            &error)) {
      gate_fail_here(gate, FAILURE_BACKEND, error.text);
    }
    free_staged(transfer);
  }
  return progress;
}

void staged_cancel(struct gate *gate, struct transfer *transfer) {
  struct staged *self = *staged_of(transfer);
  if (self && self->backend) {
    self->backend->cancel(gate, &self->on_host);
  }
  free_staged(transfer);
}

int staged_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]) {
  bytes[0] = ACCELERATOR_STAGING_BYTES;
  return 1;
}
