// A server of PMIx, which Open MPI speaks. libpmix does the work.
#pragma once

#include "base/common.h"

// The name by which the server goes in its address.
#define PMIX_SERVER_NAME "distrun-server"

// This node's name, as the ranks must be told.
const char *pmix_server_host(void);
// Loads libpmix, and tells it about the job. Returns the port on loopback at which it listens, or
// 0. It changes this process's variables, so all ranks must have been started.
int pmix_server_start(struct error *error);
// Has libpmix remove the files of the ranks, which must be gone. It does nothing without a start.
void pmix_server_stop(void);
