// Chooses the backend that runs one transfer. select.h has the rules.
#include "backend/select.h"

// Whether the inputs are few and small enough to be carried. All members must decide alike, so a
// transfer with uneven parts is never carried: its members do not know each other's sizes.
static bool is_carried(const struct gate *gate, const struct transfer *transfer) {
  size_t size = (size_t)gate->size;
  size_t input_bytes = transfer->part;
  if (transfer->pattern == PATTERN_BROADCAST) {
    input_bytes = size_max(transfer->input.bytes, transfer->output.bytes);
  } else if (transfer->pattern >= PATTERN_SCATTER) { // the input has a part for each member
    input_bytes = transfer->part * size;
  }
  return !transfer->pieces && size <= NODE_RANK_LIMIT &&
         input_bytes <= BACKEND_CARRIED_BYTES / size;
}

// The list always has a CPU library, even if that library cannot be loaded.
static const struct backend *default_cpu_library(void) {
  const struct backend *const *backend = backend_all;
  while (!(*backend)->is_cpu_library || (*backend)->is_single_node) {
    backend++;
  }
  return *backend;
}

RARE const struct backend *backend_select_slow(const struct backend *group_backend,
                                               const struct gate *gate, enum call_name call,
                                               const struct device *device,
                                               const struct transfer *transfer) {
  if (device && device->accelerator) {
    return group_backend;
  }
  // The default library can abort, so that no failed call on objects ever ends a rank.
  if (transfer->is_encrypted) {
    return default_cpu_library();
  }
  bool has_tensors = call > CALL_BARRIER && call <= CALL_SEND;
  if (!has_tensors) {
    return &backend_shm;
  }
  if (gate->is_multi_node) {
    if (is_carried(gate, transfer)) {
      return &backend_shm;
    }
    if (group_backend->on_host) { // A gate has only one CPU library for tensors.
      return group_backend->on_host;
    }
    return group_backend->is_cpu_library ? group_backend : default_cpu_library();
  }
  // In a world of one node, a group has a CPU library only because the user has named it.
  bool has_other_ranks = gate->size > 1 && !gate_is_to_self(gate);
  if (group_backend->is_cpu_library && control.shared->node_count == 1 && has_other_ranks) {
    return group_backend;
  }
  return &backend_shm;
}
