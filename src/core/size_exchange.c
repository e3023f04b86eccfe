// The size exchange. A member that finds a disagreement in the sizes fails the gate and does not go
// on. The other members then see that failure at the first synchronisation of the data.
#include "core/size_exchange.h"

#include "backend/select.h"

// The part of its input that one member will send to another. All fields count rows.
struct share {
  size_t offset, rows;
  size_t input_rows; // of the whole input
};

static struct span private_span(void *data, size_t bytes) {
  return (struct span){data, bytes, DEVICE_NOT_SHARED};
}

// Returns whether each member gets its own part of our input. Otherwise all get the whole input.
static bool is_pairwise(const struct request *request) { return request->send_rows != NULL; }

// What the root of a scatter tells the other members about its tensor.
struct scatter_header {
  struct layout layout;
  bool on_accelerator;
};

static void describe_scatter_header(struct request *request) {
  struct scatter_header *header = memory_zeroed(1, sizeof *header);
  request->sizes = header;
  struct transfer *transfer = &request->transfer;
  transfer->pattern = PATTERN_BROADCAST;
  if (request->input) {
    *header = (struct scatter_header){request->input->layout, request->device != &device_cpu};
    transfer->input = private_span(header, sizeof *header);
  } else {
    transfer->output = private_span(header, sizeof *header);
  }
}

// One array holds the shares that we receive, and after them the shares that we send.
static void describe_shares(struct request *request) {
  size_t size = (size_t)request->queue->gate.size;
  size_t sent = is_pairwise(request) ? size : 1;
  struct share *shares = memory_zeroed(size + sent, sizeof *shares);
  request->sizes = shares;
  for (size_t i = 0, offset = 0; i < sent; i++) {
    size_t rows = is_pairwise(request) ? request->send_rows[i] : request->input->count;
    shares[size + i] = (struct share){offset, rows, layout_rows(&request->input->layout)};
    offset += rows;
  }
  struct transfer *transfer = &request->transfer;
  transfer->pattern = is_pairwise(request) ? PATTERN_ALL_TO_ALL : PATTERN_ALL_GATHER;
  transfer->input = private_span(shares + size, sent * sizeof *shares);
  transfer->output = private_span(shares, size * sizeof *shares);
  transfer->part = sizeof *shares;
}

void size_exchange_describe(struct request *request) {
  request->transfer = (struct transfer){.root = request->call.root, .call = &request->call};
  if (request->call.name == CALL_SCATTER) {
    describe_scatter_header(request);
  } else {
    describe_shares(request);
  }
}

// Allocates the output with `layout`, or checks that the output which the script gave fits
// `layout`.
static bool provide_output(struct request *request, const struct layout *layout) {
  struct gate *gate = &request->queue->gate;
  struct tensor *output = request->output;
  struct error error;
  size_t count;
  if (!output->storage) {
    if (!tensor_allocate(output, request->device, layout, &error)) {
      gate_fail_here(gate, FAILURE_BACKEND, error.text);
    }
  } else if (!layout_count(layout, &count) || count != output->count ||
             layout->dtype != output->layout.dtype) {
    error_set(&error, "rank %d is sent %zu x %s, but its out holds %zu x %s", control.self->rank,
              count, dtype_names[layout->dtype], output->count, dtype_names[output->layout.dtype]);
    gate_fail_here(gate, FAILURE_MISMATCH, error.text);
  }
  return !gate->failure;
}

static void fail_with_splits(struct gate *gate, int sender, size_t sent, size_t expected) {
  struct failure *failure = gate_new_failure(gate, FAILURE_MISMATCH);
  failure_blame(failure, gate_rank(gate, sender)->rank);
  failure_blame(failure, control.self->rank);
  error_set(
      &failure->detail, "the splits differ: rank %d sends %zu row%s to rank %d, which expects %zu",
      gate_rank(gate, sender)->rank, sent, sent == 1 ? "" : "s", control.self->rank, expected);
  gate_fail(gate, failure);
}

static bool finish_shares(struct request *request) {
  struct gate *gate = &request->queue->gate;
  const struct share *shares = request->sizes;
  size_t total = 0;
  for (int member = 0; member < gate->size; member++) {
    size_t *expected = &request->receive_rows[member];
    if (*expected != REQUEST_UNKNOWN_ROWS && *expected != shares[member].rows) {
      fail_with_splits(gate, member, shares[member].rows, *expected);
      return false;
    }
    *expected = shares[member].rows;
    total += *expected;
  }
  if (total == 0 && !is_pairwise(request)) { // no member has data, and every member knows that
    return false;
  }
  size_exchange_lay_out_pieces(request);
  const struct layout *rows = &request->input->layout;
  for (int member = 0; member < gate->size; member++) {
    request->pieces[member].remote_offset =
        shares[member].offset * layout_row_elements(rows) * dtype_size(rows->dtype);
  }
  struct layout layout = layout_with_rows(rows, total);
  return !request->output || provide_output(request, &layout);
}

static bool finish_scatter_header(struct request *request) {
  const struct scatter_header *header = request->sizes;
  const struct layout *whole = &header->layout;
  if (!header->on_accelerator) {
    request->device = &device_cpu;
  }
  const struct storage *out = request->output->storage;
  const struct device *output_device = out ? out->device : request->device;
  if (header->on_accelerator != (output_device != &device_cpu)) {
    gate_fail_here(&request->queue->gate, FAILURE_MISMATCH,
                   "the root's tensor and this rank's out are not both on the CPU or both off it");
    return false;
  }
  struct layout part = layout_with_rows(whole, layout_rows(whole) / (size_t)request->group->size);
  return provide_output(request, &part);
}

bool size_exchange_finish(struct request *request) {
  if (request->call.name == CALL_SCATTER) {
    return finish_scatter_header(request);
  }
  return finish_shares(request);
}

bool size_exchange_has_large_objects(const struct request *request) {
  if (request->call.name < CALL_BROADCAST_OBJECT || request->call.name > CALL_SEND_OBJECT) {
    return false;
  }
  const struct gate *gate = &request->queue->gate;
  const struct share *shares = request->sizes;
  size_t total = 0;
  size_t largest = 0;
  for (int member = 0; member < gate->size; member++) { // a row of an object is one byte
    total += shares[member].input_rows;
    largest = size_max(largest, shares[member].input_rows);
  }
  return backend_are_objects_large(gate, total, largest);
}

void size_exchange_lay_out_pieces(struct request *request) {
  int size = request->queue->gate.size;
  const struct layout *layout = &request->input->layout;
  size_t row_bytes = layout_row_elements(layout) * dtype_size(layout->dtype);
  request->pieces = memory_zeroed((size_t)size, sizeof *request->pieces);
  struct piece piece = {0};
  for (int member = 0; member < size; member++) {
    if (is_pairwise(request)) {
      piece.send_offset += piece.send_bytes;
      piece.send_bytes = request->send_rows[member] * row_bytes;
    } else {
      piece.send_bytes = tensor_bytes(request->input);
    }
    piece.receive_offset += piece.receive_bytes;
    piece.receive_bytes = request->receive_rows[member] * row_bytes;
    request->pieces[member] = piece;
  }
}
