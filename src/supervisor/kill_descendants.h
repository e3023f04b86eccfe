// Ending every process that the job has left.
#pragma once

#include <stdbool.h>

// Kills our children. We are a subreaper, so theirs become ours as they die, and repeating this
// whenever a child is reaped ends them all, whatever group or session they have moved to.
// Returns false if there was none that we may kill.
bool kill_descendants(void);
