// What the backends for libraries that enqueue collectives on a device's stream share. Each such
// library has a `struct backend` whose `start` calls stream_start with the library's adapter, and
// which takes its other functions from STREAM_BACKEND.
#pragma once

#include "backend/phases.h"
#include "backend/stream/communicator.h"

void stream_start(const struct stream_adapter *adapter, struct gate *gate,
                  struct transfer *transfer);
bool stream_has_stopped(struct gate *gate, struct transfer *transfer);
void stream_issue(struct launch *launch);
void stream_retire(struct launch *launch);
void stream_watch(struct gate *view, struct transfer *transfer);
int stream_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]);

#define STREAM_BACKEND                                                                             \
  .poll = phases_poll, .cancel = phases_cancel, .has_stopped = stream_has_stopped,                 \
  .issue = stream_issue, .retire = stream_retire, .watch = stream_watch,                           \
  .before_exit = communicator_finish_all, .algorithm_thresholds = stream_thresholds
