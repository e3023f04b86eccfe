// The supervisor: one process for each job and node, which starts the ranks and outlives them.
#pragma once

// Holds the descriptor of the link to the job's owner. It makes this binary a supervisor.
#define SUPERVISOR_VARIABLE "DISTRUN_SUPERVISOR_DESCRIPTOR"

// Serves one job, and ends the process.
_Noreturn void supervisor_run(int owner_descriptor);
