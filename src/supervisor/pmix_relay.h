// Starts the PMIx server only when a rank calls it, so that a job without Open MPI pays nothing for
// it. The ranks call a port of ours on loopback, and we pass their bytes on to the port of libpmix.
#pragma once

#include "base/common.h"

// Returns the variables that lead a rank to us, as a list that ends with NULL. Returns NULL if this
// node has no loopback.
char **pmix_relay_listen(void);
// Call this once all ranks have been started.
void pmix_relay_accept(void);
