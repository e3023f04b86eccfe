// The ranks' calls as events of the Chrome trace format, which Perfetto opens.
#pragma once

#include "base/frame.h"
#include "control/trace.h"

// Appends to the file, each event followed by a comma. The job's owner writes its start and end.
bool timeline_start(const char *path, struct error *error);
// Whether no more events should be added for now.
bool timeline_is_behind(void);
// Adds a call that did not come through a rank's ring.
void timeline_add(const struct trace_event *event, int rank);
// Takes events as JSON text. The hub writes them to the file, and a spoke sends them to the hub.
void timeline_relay(struct field events);
// Records the last calls of a rank that has ended, the unfinished one too. Without --trace it does
// nothing.
void timeline_finish_rank(int slot);
