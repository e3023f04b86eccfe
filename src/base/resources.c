// How much of the machine this process may use. Reads both versions of control groups.
#include "base/resources.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static const char *root = "";

void resources_set_root(const char *path) { root = path; }

static bool read_text(const char *folder, const char *name, char *text, size_t capacity) {
  char path[PATH_MAX];
  text_format(path, sizeof path, "%s%s/%s", root, folder, name);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    return false;
  }
  ssize_t length = read(descriptor, text, capacity - 1);
  close(descriptor);
  text[length > 0 ? length : 0] = '\0';
  return length > 0;
}

// Returns the number after `label` in a file. Returns -1 if the number is absent, negative or
// "max".
static long long read_number(const char *folder, const char *name, const char *label) {
  char text[8192];
  const char *at = read_text(folder, name, text, sizeof text) ? strstr(text, label) : NULL;
  if (!at) {
    return -1;
  }
  at += strlen(label);
  char *end;
  long long number = strtoll(at, &end, 10);
  return end == at || number < 0 ? -1 : number;
}

static bool lists_controller(char *controllers, const char *wanted) {
  for (char *name; (name = strsep(&controllers, ","));) {
    if (strcmp(name, wanted) == 0) {
      return true;
    }
  }
  return false;
}

// Returns the least value that `measure` gives for our control group and its ancestors. `measure`
// gets the folder of a group, and whether that group is in the unified hierarchy of cgroup version
// 2.
static size_t least_over_groups(const char *controller, size_t (*measure)(const char *, bool)) {
  char text[8192];
  size_t least = SIZE_MAX;
  char *rest = read_text("/proc/self", "cgroup", text, sizeof text) ? text : NULL;
  for (char *line; (line = strsep(&rest, "\n"));) {
    strsep(&line, ":");
    char *controllers = strsep(&line, ":");
    bool unified = line && *controllers == '\0';
    if (!line || (!unified && !lists_controller(controllers, controller))) {
      continue;
    }
    char folder[PATH_MAX];
    size_t top = text_format(folder, sizeof folder, "/sys/fs/cgroup%s%s", unified ? "" : "/",
                             unified ? "" : controller);
    text_format(folder + top, sizeof folder - top, "%s/", line);
    for (char *slash; (slash = strrchr(folder + top, '/'));) {
      *slash = '\0';
      least = size_min(least, measure(folder, unified));
    }
  }
  return least;
}

static size_t quota_in_cores(const char *folder, bool unified) {
  long long quota = read_number(folder, unified ? "cpu.max" : "cpu.cfs_quota_us", "");
  if (quota <= 0) {
    return SIZE_MAX;
  }
  long long period =
      unified ? read_number(folder, "cpu.max", " ") : read_number(folder, "cpu.cfs_period_us", "");
  return period > 0 ? size_max(1, (size_t)(quota / period)) : SIZE_MAX;
}

static size_t kills_in_group(const char *folder, bool unified) {
  long long kills =
      read_number(folder, unified ? "memory.events" : "memory.oom_control", "\noom_kill ");
  return kills < 0 ? SIZE_MAX : (size_t)kills;
}

size_t resources_out_of_memory_kills(void) { return least_over_groups("memory", kills_in_group); }

static size_t memory_left_in_group(const char *folder, bool unified) {
  long long limit = read_number(folder, unified ? "memory.max" : "memory.limit_in_bytes", "");
  if (limit < 0 || limit > LLONG_MAX / 2) {
    return SIZE_MAX;
  }
  long long used = read_number(folder, unified ? "memory.current" : "memory.usage_in_bytes", "");
  // Cached files do not count as used, because the kernel drops them before it kills a process.
  static const char *const caches[2][2] = {{"total_active_file ", "total_inactive_file "},
                                           {"\nactive_file ", "\ninactive_file "}};
  for (int i = 0; i < 2; i++) {
    long long cached = read_number(folder, "memory.stat", caches[unified][i]);
    if (cached > 0) {
      used -= cached;
    }
  }
  if (used < 0) {
    used = 0;
  }
  return used >= limit ? 0 : (size_t)(limit - used);
}

int resources_allowed_cpus(int cpus[RESOURCES_CPU_LIMIT]) {
  cpu_set_t mask[RESOURCES_CPU_LIMIT / CPU_SETSIZE];
  int count = 0;
  if (sched_getaffinity(0, sizeof mask, mask) == 0) {
    for (int cpu = 0; cpu < RESOURCES_CPU_LIMIT; cpu++) {
      if (CPU_ISSET_S(cpu, sizeof mask, mask)) {
        cpus[count++] = cpu;
      }
    }
  }
  return count;
}

int resources_usable_cores(void) {
  int cpus[RESOURCES_CPU_LIMIT];
  size_t allowed = size_max(1, (size_t)resources_allowed_cpus(cpus));
  return (int)size_min(allowed, least_over_groups("cpu", quota_in_cores));
}

struct headroom resources_memory_headroom(void) {
  long long available = read_number("/proc", "meminfo", "MemAvailable:");
  size_t on_machine = available < 0 ? SIZE_MAX : (size_t)available * KIB;
  size_t in_group = least_over_groups("memory", memory_left_in_group);
  if (in_group < on_machine) {
    return (struct headroom){in_group, "under the control group's limit"};
  }
  return (struct headroom){on_machine, "on this machine"};
}

size_t resources_limit(int resource) {
  struct rlimit limit;
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
    return SIZE_MAX;
  }
  return limit.rlim_cur;
}
