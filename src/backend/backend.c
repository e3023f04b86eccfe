// The list of backends, and the calls that go to all of them.
#include "backend/backend.h"

#include <string.h>

// The only list of backends. X(shm) stands for the table `backend_shm`. Users see them in this
// order, and a device's default backend is the first that serves the device and the job's nodes.
#define BACKENDS(X) X(shm) X(gloo) X(mpi) X(nccl) X(rccl) X(ccl) X(ccl_xpu) X(hccl)

#define DECLARE(name) extern const struct backend backend_##name;
BACKENDS(DECLARE)

#define ADDRESS(name) &backend_##name,
const struct backend *const backend_all[] = {BACKENDS(ADDRESS) NULL};

const struct backend *backend_find(const char *name) {
  const struct backend *const *backend = backend_all;
  while (*backend && strcmp((*backend)->name, name) != 0) {
    backend++;
  }
  return *backend;
}

bool backend_finalize_all(void) {
  bool has_left_launcher = false;
  for (const struct backend *const *backend = backend_all; *backend; backend++) {
    if ((*backend)->finalize && (*backend)->finalize()) {
      has_left_launcher |= (*backend)->needs_mpi_launcher;
    }
  }
  return has_left_launcher;
}

void backend_leave_world(void) {
  for (const struct backend *const *backend = backend_all; *backend; backend++) {
    if ((*backend)->leave_world) {
      (*backend)->leave_world();
    }
  }
}

bool backend_before_exit_all(void) {
  bool finished = true;
  for (const struct backend *const *backend = backend_all; *backend; backend++) {
    if ((*backend)->before_exit && !(*backend)->before_exit()) {
      finished = false;
    }
  }
  return finished;
}
