// Starting a process as the child of another process, the starter. The child so inherits what only
// the starter has: a task's GPUs, cores, variables and container. A starter also outlasts an
// attempt, so it can keep a standby. Both sides are the same binary.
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
// process have been killed, but for `spared` and the standby (base/standby.h).
void starter_serve(int connection, pid_t spared);

// This variable makes the binary a starter of our own. It holds the arguments of starter_run.
#define STARTER_VARIABLE "DISTRUN_STARTER_DESCRIPTORS"
// Sends one byte once it may be called. It then serves each connection to the listener in turn,
// until the link closes.
_Noreturn void starter_run(int link, int listener);
