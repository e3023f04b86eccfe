// The backends that this build knows.
#include "backend/backend.h"

#include <string.h>

const struct backend *const backend_all[] = {&backend_shm,  &backend_gloo, &backend_mpi,
                                             &backend_ccl,  &backend_nccl, &backend_rccl,
                                             &backend_hccl, NULL};

const struct backend *backend_find(const char *name) {
  const struct backend *const *backend = backend_all;
  while (*backend && strcmp((*backend)->name, name) != 0) {
    backend++;
  }
  return *backend;
}

bool backend_finish_all(void) {
  bool finished = true;
  for (const struct backend *const *backend = backend_all; *backend; backend++) {
    finished &= !(*backend)->finish || (*backend)->finish();
  }
  return finished;
}
