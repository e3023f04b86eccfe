// What a kind of device provides: discovery, memory, and operations on its own tensors.
#pragma once

#include "base/common.h"
#include "device/computation.h"

#define DEVICE_NOT_SHARED UINT64_MAX

struct device_description {
  char name[128];
  size_t memory;
  char uuid[48]; // empty where there is none
  char pci[24];
};

struct allocation {
  char *data;
  size_t bytes;
  uint64_t heap_offset; // where the node's other ranks can map it, or DEVICE_NOT_SHARED
  void *owner;          // the allocator's own
};

// What a device other than the CPU has besides. A rank uses one of them.
struct accelerator {
  // Whether its driver is there at all, without starting it. If not, `problem` says what is
  // missing.
  bool (*is_installed)(struct problem *problem);
  void (*select)(int index);              // before first use
  bool (*enter)(struct problem *problem); // readies this thread for a library that uses the device
  void (*empty_cache)(void);
  bool (*has_kernels)(void); // once entered; without them, local operations go through the host
  bool (*stream)(void **stream, struct problem *problem);
  bool (*synchronize)(struct problem *problem);
  // Gives the stream for collectives, ordered after all that is on the main stream now.
  bool (*begin_collective)(void **stream, struct problem *problem);
  bool (*poll_collective)(bool *done, struct problem *problem);
  // Events on that stream: the start or the end of what is timed, and once done the time between.
  bool (*mark_timer)(bool is_end, struct problem *problem);
  bool (*read_timer)(double *seconds, struct problem *problem);
  size_t staging_bytes; // copies to and from the host go in steps of this size
};

// Calls take effect in order. They may return before the device has finished, but not before they
// are through with host memory. `allocate` and `release` may come from any thread. Only on the CPU
// may the two sides of `copy` overlap.
struct device {
  const char *type;
  const struct accelerator *accelerator; // NULL for the CPU
  bool (*count)(int *count, struct problem *problem);
  bool (*describe)(int index, struct device_description *description, struct problem *problem);
  bool (*allocate)(struct allocation *allocation, size_t bytes, struct problem *problem);
  void (*release)(const struct allocation *allocation);
  bool (*upload)(void *target, const void *host, size_t bytes, struct problem *problem);
  bool (*download)(void *host, const void *source, size_t bytes, struct problem *problem);
  bool (*copy)(void *target, const void *source, size_t bytes, struct problem *problem);
  bool (*copy_rows)(const struct rows *rows, struct problem *problem); // optional
  bool (*compute)(const struct computation *computation, struct scalar *result,
                  struct problem *problem);
};

extern const struct device device_cpu, device_cuda;

// NULL for a type that this build has no table for.
const struct device *device_find(const char *type);

bool device_copy_each_row(const struct device *device, const struct rows *rows,
                          struct problem *problem);
// A device's `compute` where it has no kernels.
bool device_compute_through_host(const struct device *device, const struct computation *job,
                                 struct scalar *result, struct problem *problem);
