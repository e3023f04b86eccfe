// Finding processes through /proc.
#include "base/descendants.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/process.h"

// The ancestors of a process are read one by one, and so could seem to form a cycle.
#define ANCESTOR_LIMIT 64

// All zeros if the process is gone.
struct relations {
  bool is_alive; // it is no zombie
  pid_t parent, group;
};

static struct relations relations_of(pid_t pid) {
  char text[256];
  process_read_file(pid, "stat", text, sizeof text);
  char *rest = strrchr(text, ')'); // followed by " STATE PARENT GROUP"
  struct relations found = {0};
  if (rest && strlen(rest) > 4) {
    found.is_alive = rest[2] != 'Z' && rest[2] != 'X';
    found.parent = (pid_t)strtol(rest + 4, &rest, 10);
    found.group = (pid_t)strtol(rest, NULL, 10);
  }
  return found;
}

// Returns 0 after the last one.
static pid_t next_process(DIR *processes) {
  for (const struct dirent *entry; processes && (entry = readdir(processes));) {
    pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
    if (pid > 0) {
      return pid;
    }
  }
  if (processes) {
    closedir(processes);
  }
  return 0;
}

bool descendants_kill(const pid_t *spared, size_t spared_count) {
  DIR *processes = opendir("/proc");
  bool killed = false;
  pid_t self = getpid();
  for (pid_t pid; (pid = next_process(processes));) {
    bool is_spared = false;
    for (size_t i = 0; i < spared_count; i++) {
      is_spared |= pid == spared[i];
    }
    // A child's id cannot be reused before we reap it, so this never hits a stranger.
    killed |= !is_spared && relations_of(pid).parent == self && kill(pid, SIGKILL) == 0;
  }
  return killed;
}

static bool descends_from(pid_t pid, pid_t ancestor) {
  for (int i = 0; i < ANCESTOR_LIMIT && pid > 1 && pid != ancestor; i++) {
    pid = relations_of(pid).parent;
  }
  return pid == ancestor;
}

void descendants_list_group(pid_t group, pid_t leader_of_helpers, struct buffer *members) {
  DIR *processes = opendir("/proc");
  for (pid_t pid; (pid = next_process(processes));) {
    bool is_member = getpgid(pid) == group && descendants_is_alive(pid) &&
                     !(leader_of_helpers && descends_from(pid, leader_of_helpers));
    if (is_member || pid == leader_of_helpers) {
      buffer_append(members, &pid, sizeof pid);
    }
  }
}

pid_t descendants_find_worker(pid_t pid) {
  for (int depth = 0; depth < ANCESTOR_LIMIT; depth++) {
    long call = process_system_call(pid);
    char name[64];
    char children[64];
    text_format(name, sizeof name, "task/%d/children", pid);
    process_read_file(pid, name, children, sizeof children);
    // The first child is taken, since the later ones of a pipeline only filter its output.
    if ((call != SYS_wait4 && call != SYS_waitid && call != SYS_rt_sigsuspend) || !*children) {
      break;
    }
    pid = (pid_t)strtol(children, NULL, 10);
  }
  return pid;
}

bool descendants_is_alive(pid_t pid) { return relations_of(pid).is_alive; }
pid_t descendants_parent_of(pid_t pid) { return relations_of(pid).parent; }
