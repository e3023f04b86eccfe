// Starting a child process: ranks, the supervisor and the commands of dist.run.
#pragma once

#include <sched.h>
#include <sys/types.h>

#include "base/common.h"

// Runs this very binary, even if its file has been replaced since.
#define PROCESS_SELF "/proc/self/exe"
#define PROCESS_NO_INPUT (-1)

enum process_group { PROCESS_SAME_GROUP, PROCESS_NEW_GROUP, PROCESS_NEW_SESSION };

struct process_options {
  const char *program; // looked up in the child's PATH
  char *const *arguments;
  // Changes to our environment, as lists that end with NULL: "NAME=value" sets, "NAME" removes.
  // A later change wins.
  char *const *changes[3];
  int standard[3]; // the child's descriptors 0 to 2; the first may be PROCESS_NO_INPUT
  const int *kept; // further descriptors that it inherits under the same numbers; ends with 0
  enum process_group group;
  int death_signal;      // what it gets when we die
  const cpu_set_t *cpus; // NULL leaves it unbound
  size_t cpus_bytes;
};

// Returns the child's id once it runs the program, or -1 with errno set.
pid_t process_start(const struct process_options *options);

// Raises our soft limit on descriptors as far as it goes. Children get the old one back.
void process_raise_descriptor_limit(void);

// Opens the file that another process has open, close-on-exec. Gives -1 with errno set on failure.
int process_open_descriptor(pid_t pid, int descriptor, int mode);

// The status that a shell would show for a status from waitpid.
int process_exit_code(int status);
