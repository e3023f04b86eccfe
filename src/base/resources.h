// How much of the machine this process may use, counting affinity, control groups and rlimits.
#pragma once

#include "base/common.h"

// The highest CPU number that masks are sized for.
#define RESOURCES_CPU_LIMIT 8192

// Fills `cpus` with the CPUs that we may run on, in order, and returns how many there are.
int resources_allowed_cpus(int cpus[RESOURCES_CPU_LIMIT]);

// The allowed CPUs, or fewer under a CPU quota.
int resources_usable_cores(void);

struct headroom {
  size_t bytes;
  const char *limit; // what sets it, to follow "is left"
};

// The memory that can still be taken without waking the out-of-memory killer.
struct headroom resources_memory_headroom(void);

// The soft value of an RLIMIT_*, or SIZE_MAX.
size_t resources_limit(int resource);

// Reads control groups and memory figures below `root` in place of "/".
void resources_set_root(const char *root);
