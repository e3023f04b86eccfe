// This node's topology as hwloc's XML. A rank of MPICH that gets it need not discover that itself.
#pragma once

// Makes the file at the first call. Returns its path, or NULL if libhwloc is missing or has failed.
const char *topology_file_path(void);
// Keeps hwloc in this process from loading its plugins, which probe displays and GPUs, and may
// hang. It sets a variable, so all ranks must have been started.
void topology_file_skip_plugins(void);
