// Starting a process as the child of another process, the starter. The child so inherits what only
// the starter has: a task's GPUs, cores, variables and container. Both sides are the same binary.
#pragma once

#include "base/process.h"

// What a starter sends, once it has started its child.
struct starter_event {
  int signal;      // one that the starter has received, or 0
  int wait_status; // otherwise, that of the child
};

// Gives the starter a copy of a descriptor. Returns its number there, or -1 with errno set.
int starter_lend(int connection, int descriptor);
// Like process_start. The descriptors are those of the starter, and `kept` has at most three. The
// child gets a session of its own, and only those of the CPUs that the starter may use.
pid_t starter_start(int connection, const struct process_options *options);

// The starter's side. It returns once the connection has closed, and all descendants of this
// process but for `spared` have been killed.
void starter_serve(int connection, pid_t spared);
