// The steps of a hierarchical all_reduce that stay on a node.
#include "backend/cpu_library/hierarchical.h"

#include <stdlib.h>

#include "backend/shm/send_buffer.h"
#include "backend/shm/window.h"
#include "compute/kernels/kernels.h"

void hierarchical_make_plan(struct hierarchical_plan *plan, const struct gate *gate, int **rail,
                            int *rail_size) {
  *plan = (struct hierarchical_plan){.local_members = memory_zeroed(NODE_RANK_LIMIT, sizeof(int))};
  for (int member = 0; member < gate->size; member++) {
    if (member == gate->member) {
      plan->local_index = plan->local_count;
    }
    if (control_is_local(gate->member_slots[member])) {
      plan->local_members[plan->local_count++] = member;
    }
  }
  int *counts = memory_zeroed((size_t)control.shared->node_count, sizeof *counts);
  *rail = memory_zeroed((size_t)control.shared->node_count, sizeof **rail);
  *rail_size = 0;
  for (int member = 0; member < gate->size; member++) {
    if (counts[gate_rank(gate, member)->node]++ == plan->local_index) {
      (*rail)[(*rail_size)++] = member;
    }
  }
  int nodes = 0;
  plan->rails = plan->local_count;
  for (int i = 0; i < control.shared->node_count; i++) {
    nodes += counts[i] > 0;
    if (counts[i] > 0 && counts[i] < plan->rails) {
      plan->rails = counts[i];
    }
  }
  if (nodes == 1 || nodes == gate->size) {
    plan->rails = 0;
  }
  if (plan->local_index >= plan->rails) {
    *rail_size = 0;
  }
  free(counts);
}

void hierarchical_share(struct gate *gate, struct span tensor) {
  send_buffer_share_heap();
  memcpy(gate_next_payload(gate), &tensor.heap_offset, sizeof tensor.heap_offset);
}

static struct range slice_of(const struct hierarchical_plan *plan, size_t bytes, int rail) {
  size_t each = size_round_up(bytes / (size_t)plan->rails + 1, CACHE_LINE);
  size_t begin = size_min((size_t)rail * each, bytes);
  return (struct range){begin, size_min(begin + each, bytes)};
}

static const char *locate(struct gate *gate, int member, struct range range) {
  uint64_t offset;
  memcpy(&offset, gate_line(gate, member)->payload, sizeof offset);
  return send_buffer_locate_in_heap(gate, member, offset + range.begin, range.end - range.begin);
}

struct transfer hierarchical_describe_slice(const struct hierarchical_plan *plan,
                                            const struct transfer *transfer) {
  struct range slice = slice_of(plan, transfer->input.bytes, plan->local_index);
  struct span own = {transfer->output.data + slice.begin, slice.end - slice.begin};
  return (struct transfer){PATTERN_ALL_REDUCE, transfer->dtype, transfer->op,
                           .input = own,       .output = own,   .part = own.bytes};
}

void hierarchical_reduce(const struct hierarchical_plan *plan, struct gate *gate,
                         const struct transfer *transfer) {
  struct range slice = slice_of(plan, transfer->input.bytes, plan->local_index);
  struct span own = {transfer->output.data + slice.begin, slice.end - slice.begin};
  const void *inputs[NODE_RANK_LIMIT];
  for (int i = 0; i < plan->local_count && own.bytes > 0 && !gate->failure; i++) {
    inputs[i] = i == plan->local_index ? transfer->input.data + slice.begin
                                       : locate(gate, plan->local_members[i], slice);
  }
  if (own.bytes > 0 && !gate->failure) {
    kernels_reduce(&(struct reduction){transfer->dtype,
                                       transfer->op == OP_AVG ? OP_SUM : transfer->op, own.data,
                                       inputs, plan->local_count, own.bytes});
  }
}

void hierarchical_collect(const struct hierarchical_plan *plan, struct gate *gate,
                          const struct transfer *transfer) {
  for (int i = 0; i < plan->rails && !gate->failure; i++) {
    struct range slice = slice_of(plan, transfer->input.bytes, i);
    if (i == plan->local_index || slice.begin == slice.end) {
      continue;
    }
    const char *source = locate(gate, plan->local_members[i], slice);
    if (source) {
      memcpy(transfer->output.data + slice.begin, source, slice.end - slice.begin);
    }
  }
  window_trim();
}
