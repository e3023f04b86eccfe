// A server of PMI-1, which MPICH and Intel MPI speak over an inherited socket.
#pragma once

#include "supervisor/rank.h"

// Returns the rank's end of a new socket, which the caller must close; or -1 with errno set.
int pmi_server_open(struct rank *rank);
// Serves what a rank has sent before its end, and closes its socket, if it has one.
void pmi_server_finish(struct rank *rank);
// Removes the files that ranks leave if they do not finalize. The ranks must be gone.
void pmi_server_stop(void);
