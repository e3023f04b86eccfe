// Ending every process that the job has left.
#include "supervisor/kill_descendants.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/common.h"

static pid_t parent_of(pid_t pid) {
  char text[256];
  text_format(text, sizeof text, "/proc/%d/stat", pid);
  int descriptor = open(text, O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) {
    return -1;
  }
  ssize_t length = read(descriptor, text, sizeof text - 1);
  close(descriptor);
  text[length > 0 ? length : 0] = '\0';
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
