// Starting and ending MPI, which all ranks of the world must do.
#pragma once

#include "base/common.h"

// Fails unless MPI's world is ours. Only the first call starts it.
bool mpi_begin(int rank, int world_size, struct error *error);
// Does nothing unless it has begun. Returns whether it had.
bool mpi_end(void);
