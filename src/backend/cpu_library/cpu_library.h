// What the backends for blocking libraries that move CPU memory share. Each such library has a
// `struct backend` whose `start` calls cpu_library_start with the library's adapter, and which
// takes its other functions from CPU_LIBRARY_BACKEND.
#pragma once

#include "backend/backend.h"
#include "backend/cpu_library/adapter.h"
#include "backend/cpu_library/team.h"
#include "backend/phases.h"

// `adapter` is NULL if the library cannot be used, and then `error` says why.
void cpu_library_start(const struct cpu_library_adapter *adapter, const struct error *error,
                       struct gate *gate, struct transfer *transfer);
void cpu_library_cancel(struct gate *gate, struct transfer *transfer);
int cpu_library_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]);

#define CPU_LIBRARY_BACKEND                                                                        \
  .device = &device_cpu, .is_cpu_library = true, .poll = phases_poll,                              \
  .cancel = cpu_library_cancel, .before_exit = team_finish_all,                                    \
  .algorithm_thresholds = cpu_library_thresholds
