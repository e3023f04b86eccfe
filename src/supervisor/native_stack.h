// The stack of any program, taken from outside with ptrace and libdw.
#pragma once

#include <sys/types.h>

#include "base/common.h"

// Appends a line for each frame of the process's main thread, the innermost first. A line has the
// function, the source file, the line number and the binary, with tabs between them, and any may be
// empty. If the stack cannot be taken, the one line is "Note: " and the reason.
// The process is stopped for some milliseconds. Unless the job `is_ending`, it notices nothing.
void native_stack_append(pid_t pid, bool is_ending, struct buffer *text);

// Call this with each result of waitpid. Returns true if that was only a process which has stopped
// too late for native_stack_append.
bool native_stack_release(pid_t pid, int wait_status);
