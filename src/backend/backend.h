// What a backend provides, and the one descriptor of the data movement that it is asked for.
#pragma once

#include "backend/operation.h"
#include "control/gate.h"

struct span {
  char *data;
  size_t bytes;
  uint64_t heap_offset; // or DEVICE_NOT_SHARED
};

// Input and output are apart, or overlap as in the pattern's in-place form: they are equal, or the
// shorter is this member's own part of the longer. A member that takes no data has no output.
struct transfer {
  enum pattern pattern;
  enum dtype dtype;
  enum op op;
  int root;
  struct span input, output;
  size_t part;                // the bytes for or from each member...
  const struct piece *pieces; // ...unless this gives them one by one
  const struct call *call;    // to compare at the gate before any data moves; or NULL
  size_t repeats; // for a benchmark on a device: how often to run it, under its timer; or 0
  alignas(8) char state[128]; // the backend's
};

#define BACKEND_THRESHOLD_LIMIT 8

struct backend_status {
  char version[24];    // empty if it did not load
  const char *library; // the file that did, if it has one
  struct error reason;
};

struct backend {
  const char *name;
  bool is_cpu_library; // it moves CPU tensors, which are otherwise left to shm and gloo
  // Whether it can be used here, given a device for it.
  bool (*probe)(struct backend_status *status);
  void (*start)(struct gate *gate, struct transfer *transfer);
  // Never waits. Reports a failure through gate_fail.
  enum progress (*poll)(struct gate *gate, struct transfer *transfer);
  // Ends a transfer whose gate has failed. Its buffers are not touched afterwards.
  void (*cancel)(struct gate *gate, struct transfer *transfer);
  // Optional, for the end of the process. False if a thread is stuck in the library.
  bool (*finish)(void);
  // The sizes in bytes past which a group of `size` changes its algorithm. Returns how many.
  int (*algorithm_thresholds)(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]);
};

extern const struct backend backend_shm, backend_gloo, backend_mpi, backend_ccl, backend_nccl,
    backend_rccl, backend_hccl;

// Ends with NULL.
extern const struct backend *const backend_all[];
const struct backend *backend_find(const char *name);

// False if the process must end without running the libraries' exit handlers.
bool backend_finish_all(void);
