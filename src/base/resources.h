// How much of the machine this process may use, counting affinity, control groups and rlimits.
#pragma once

#include "base/common.h"

// CPU masks have room for this many CPUs.
#define RESOURCES_CPU_LIMIT 8192

// Fills `cpus` with the CPUs that we may run on, in order, and returns how many there are.
int resources_allowed_cpus(int cpus[RESOURCES_CPU_LIMIT]);

// Returns the number of allowed CPUs, or a smaller number under a CPU quota.
int resources_usable_cores(void);

struct headroom {
  size_t bytes;
  const char *limit; // names the limit in a message, after the words "is left"
};

// Returns how much memory can still be taken before the out-of-memory killer acts.
struct headroom resources_memory_headroom(void);

// Returns the soft value of an RLIMIT_*, or SIZE_MAX if there is no limit.
size_t resources_limit(int resource);

// For tests: makes this module read /proc and /sys below `root`.
void resources_set_root(const char *root);
// How many processes of our control group the kernel has killed for lack of memory. SIZE_MAX if
// that cannot be read.
size_t resources_out_of_memory_kills(void);
