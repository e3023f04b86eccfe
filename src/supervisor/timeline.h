// The ranks' calls as events of the Chrome trace format, which Perfetto opens.
#pragma once

#include "base/common.h"

// Appends to the file, each event followed by a comma. The job's owner writes its start and end.
bool timeline_start(const char *path, struct error *error);
// Takes the events that a spoke has sent in place of writing them.
void timeline_relay(const char *events, size_t bytes);
// Takes a rank's last calls, with the one in which it ended. Does nothing without a timeline.
void timeline_finish_rank(int slot);
