// The parts of an all_reduce in layers that stay on a node.
#include "backend/cpu_library/hierarchical.h"

#include <stdlib.h>

#include "backend/shm/send_buffer.h"
#include "backend/shm/window.h"
#include "compute/kernels/kernels.h"

void layers_plan(struct layers *layers, const struct gate *gate, int **rail, int *rail_size) {
  *layers = (struct layers){.neighbours = memory_zeroed(NODE_RANK_LIMIT, sizeof(int))};
  for (int member = 0; member < gate->size; member++) {
    layers->own = member == gate->member ? layers->neighbour_count : layers->own;
    if (control_is_local(gate->local_ranks[member])) {
      layers->neighbours[layers->neighbour_count++] = member;
    }
  }
  int *counts = memory_zeroed((size_t)control.shared->node_count, sizeof *counts);
  *rail = memory_zeroed((size_t)control.shared->node_count, sizeof **rail);
  *rail_size = 0;
  for (int member = 0; member < gate->size; member++) {
    if (counts[gate_rank(gate, member)->node]++ == layers->own) {
      (*rail)[(*rail_size)++] = member;
    }
  }
  int nodes = 0;
  layers->rails = layers->neighbour_count;
  for (int i = 0; i < control.shared->node_count; i++) {
    nodes += counts[i] > 0;
    layers->rails = counts[i] > 0 && counts[i] < layers->rails ? counts[i] : layers->rails;
  }
  layers->rails = nodes > 1 && nodes < gate->size ? layers->rails : 0;
  *rail_size = layers->own < layers->rails ? *rail_size : 0;
  free(counts);
}

void layers_offer(struct gate *gate, struct span tensor) {
  send_buffer_share_heap();
  memcpy(gate_next_payload(gate), &tensor.heap_offset, sizeof tensor.heap_offset);
}

static struct range slice_of(const struct layers *layers, size_t bytes, int place) {
  size_t each = size_round_up(bytes / (size_t)layers->rails + 1, CACHE_LINE);
  size_t begin = size_min((size_t)place * each, bytes);
  return (struct range){begin, size_min(begin + each, bytes)};
}

static const char *locate(struct gate *gate, int member, struct range range) {
  uint64_t offset;
  memcpy(&offset, gate_line(gate, member)->payload, sizeof offset);
  return send_buffer_locate_in_heap(gate, member, offset + range.begin, range.end - range.begin);
}

struct transfer layers_reduce(const struct layers *layers, struct gate *gate,
                              const struct transfer *transfer) {
  struct range slice = slice_of(layers, transfer->input.bytes, layers->own);
  struct span own = {transfer->output.data + slice.begin, slice.end - slice.begin};
  const void *inputs[NODE_RANK_LIMIT];
  for (int i = 0; i < layers->neighbour_count && own.bytes > 0 && !gate->failure; i++) {
    inputs[i] = i == layers->own ? transfer->input.data + slice.begin
                                 : locate(gate, layers->neighbours[i], slice);
  }
  if (own.bytes > 0 && !gate->failure) {
    kernels_reduce(&(struct reduction){transfer->dtype,
                                       transfer->op == OP_AVG ? OP_SUM : transfer->op, own.data,
                                       inputs, layers->neighbour_count, own.bytes});
  }
  return (struct transfer){PATTERN_ALL_REDUCE, transfer->dtype, transfer->op,
                           .input = own,       .output = own,   .part = own.bytes};
}

void layers_collect(const struct layers *layers, struct gate *gate,
                    const struct transfer *transfer) {
  for (int i = 0; i < layers->rails && !gate->failure; i++) {
    struct range slice = slice_of(layers, transfer->input.bytes, i);
    const char *source = i == layers->own || slice.begin == slice.end
                             ? NULL
                             : locate(gate, layers->neighbours[i], slice);
    if (source) {
      memcpy(transfer->output.data + slice.begin, source, slice.end - slice.begin);
    }
  }
  window_trim();
}
