// Chooses the backend that runs one transfer, which is not always the backend of its group.
//
//   Large objects between nodes             the default CPU library, or shm if a member lacks it
//   Other objects, barriers and sizes       shm
//   Tensors on an accelerator               the group's backend
//   CPU tensors, in a world of one node     the group's CPU library if it has one, and else shm
//   CPU tensors, in a world of several      shm if they stay on a node or are small; else the
//                                           group's CPU library, or the default one
#pragma once

#include "backend/backend.h"

// Between nodes, inputs that add up to no more than this are "carried": they travel in the gate's
// own exchange, and no library is entered.
#define BACKEND_CARRIED_BYTES (64 * KIB)

// Whether objects that add up to `total` bytes are large, and so move encrypted on a CPU library.
// `largest` is the most that one member sends. If that fits in the gate's buffer, the gate moves
// all the objects in one round, and nobody needs to connect.
static inline bool backend_are_objects_large(const struct gate *gate, size_t total,
                                             size_t largest) {
  return gate->is_multi_node && total > BACKEND_CARRIED_BYTES && largest > gate->buffer_bytes;
}

// For the runtime's own small messages, such as a size exchange.
static inline const struct backend *backend_select_for_metadata(void) { return &backend_shm; }

// The part of backend_select that is not inlined.
const struct backend *backend_select_slow(const struct backend *group_backend,
                                          const struct gate *gate, enum call_name call,
                                          const struct device *device,
                                          const struct transfer *transfer);

// For a call's own data. `device` is NULL if the call has no data.
static inline const struct backend *backend_select(const struct backend *group_backend,
                                                   const struct gate *gate, enum call_name call,
                                                   const struct device *device,
                                                   const struct transfer *transfer) {
  if (group_backend == &backend_shm && !gate->is_multi_node) {
    return &backend_shm;
  }
  return backend_select_slow(group_backend, gate, call, device, transfer);
}
