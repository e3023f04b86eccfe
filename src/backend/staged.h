// Moves the tensors of a device that has no library of ours: it copies the input to the host, lets
// a CPU library move that, and copies the result back.
#pragma once

#include "backend/backend.h"

void staged_start(const struct backend *on_host, struct gate *gate, struct transfer *transfer);
enum progress staged_poll(struct gate *gate, struct transfer *transfer);
void staged_cancel(struct gate *gate, struct transfer *transfer);
int staged_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]);

#define STAGED_BACKEND                                                                             \
  .poll = staged_poll, .cancel = staged_cancel, .algorithm_thresholds = staged_thresholds
