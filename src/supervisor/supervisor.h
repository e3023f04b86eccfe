// The supervisor: one process for each job and node, which starts the ranks and outlives them.
#pragma once

// This variable makes the binary a supervisor. It holds the descriptor of the link to the owner.
#define SUPERVISOR_VARIABLE "DISTRUN_SUPERVISOR_DESCRIPTOR"

// Serves one job, and ends the process.
_Noreturn void supervisor_run(int owner_descriptor);
