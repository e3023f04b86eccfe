// Ending every process that the job has left.
#pragma once

#include <stdbool.h>

// Kills our children. We are a subreaper, so their children become ours as they die. Calling this
// again whenever a child is reaped therefore ends all descendants, whatever group or session they
// have moved to. Returns false if there was none that we may kill.
bool kill_descendants(void);
