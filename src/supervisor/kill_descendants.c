// Ending every process that the job has left.
#include "supervisor/kill_descendants.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/process.h"

static pid_t parent_of(pid_t pid) {
  char text[256];
  process_read_file(pid, "stat", text, sizeof text);
  const char *name_end = strrchr(text, ')'); // followed by " STATE PARENT"
  return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : -1;
}

bool kill_descendants(void) {
  DIR *processes = opendir("/proc");
  if (!processes) {
    return false;
  }
  bool killed = false;
  pid_t self = getpid();
  for (const struct dirent *entry; (entry = readdir(processes));) {
    // A child's id cannot be reused before we reap it, so this never hits a stranger.
    pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
    killed |= pid > 0 && parent_of(pid) == self && kill(pid, SIGKILL) == 0;
  }
  closedir(processes);
  return killed;
}
