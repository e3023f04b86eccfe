// Starts child processes: ranks, the supervisor and the commands of dist.run.
#pragma once

#include <sched.h>
#include <sys/types.h>

#include "base/common.h"

// The path that runs this same binary, even if its file has been replaced since it started.
#define PROCESS_SELF "/proc/self/exe"
#define PROCESS_NO_INPUT (-1)

enum process_group { PROCESS_SAME_GROUP, PROCESS_NEW_GROUP, PROCESS_NEW_SESSION };

struct process_options {
  const char *program; // looked up in the child's PATH
  char *const *arguments;
  // Changes to our environment, as lists that end with NULL: "NAME=value" sets, "NAME" removes.
  // A later change wins.
  char *const *changes[4];
  int standard[3]; // the child's descriptors 0 to 2; the first may be PROCESS_NO_INPUT
  const int *kept; // more descriptors that the child inherits under their numbers; ends with 0
  enum process_group group;
  int death_signal;      // the signal that the child gets when we die, or 0
  const cpu_set_t *cpus; // the CPUs to bind the child to, or NULL
  size_t cpus_bytes;
};

// Returns the child's id once the child has executed the program, or -1 with errno set.
pid_t process_start(const struct process_options *options);

// Raises our soft limit on descriptors to the hard limit. Children get the old soft limit back.
void process_raise_descriptor_limit(void);

// Turns a status from waitpid into the exit status that a shell would show.
int process_exit_code(int status);

// Reads the start of a file in /proc/PID. The text is empty if that file cannot be read.
void process_read_file(pid_t pid, const char *name, char *text, size_t capacity);
// The system call in which a process is blocked. Returns -1 if it runs, or if we may not know.
long process_system_call(pid_t pid);
// Any signal cuts such a sleep short, and a look at a healthy job must not change it.
bool process_call_is_sleep(long system_call);
