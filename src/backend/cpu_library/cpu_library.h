// The backend for blocking libraries that move CPU memory. Each such library is a `struct backend`
// whose `start` calls host_start with its adapter, and whose rest is shared.
#pragma once

#include "backend/backend.h"
#include "backend/cpu_library/adapter.h"

// Across nodes, inputs that add up to no more than this travel with the gate's own exchange.
#define HOST_CARRIED_BYTES (64 * KIB)

// `adapter` is NULL if the library is missing, and then `problem` says why.
void host_start(const struct host_adapter *adapter, const struct error *error, struct gate *gate,
                struct transfer *transfer);
enum progress host_poll(struct gate *gate, struct transfer *transfer);
void host_cancel(struct gate *gate, struct transfer *transfer);
int host_thresholds(int size, size_t bytes[BACKEND_SWITCH_LIMIT]);

#define HOST_BACKEND                                                                               \
  .is_cpu_library = true, .poll = host_poll, .cancel = host_cancel, .finish = team_finish_all,     \
  .algorithm_thresholds = host_thresholds
