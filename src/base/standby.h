// The standby of a starter (base/starter.h): a Python process for the rank's next attempt. It loads
// the modules of PyTorch that the running rank has loaded, and waits before it runs the program.
// python/distrun_standby.py is its side.
#pragma once

#include "base/process.h"

// A rank that has this variable among its changes gets a standby.
#define STANDBY_VARIABLE "DISTRUN_STANDBY"

// Like process_start, but lets the standby become the rank if it has the same command and
// environment.
pid_t standby_start_rank(const struct process_options *options);

// Starts the standby once the running rank, which has these options, has stopped importing. Returns
// the milliseconds until the next call is due, or -1 if none is.
int standby_poll(const struct process_options *options);

// Call this when the rank's attempt is over. Returns the id of the standby that is to be kept, or
// 0.
pid_t standby_keep(void);
void standby_note_exit(pid_t pid);
