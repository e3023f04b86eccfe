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
  void *owner;          // private to the allocator
};

// Calls take effect in order. They may return before the device has finished, but not while they
// still need the caller's host memory. `allocate`, `release` and the copies may be called from any
// thread. The two sides of `copy` may overlap only on the CPU.
struct device {
  const char *type;
  const struct accelerator *accelerator; // NULL for the CPU
  // Tells whether the driver is installed, without starting it. If not, `error` says what is
  // missing. NULL for the CPU.
  bool (*is_installed)(struct error *error);
  bool (*count)(int *count, struct error *error);
  bool (*describe)(int index, struct device_description *description, struct error *error);
  bool (*allocate)(struct allocation *allocation, size_t bytes, struct error *error);
  void (*release)(const struct allocation *allocation);
  bool (*upload)(void *target, const void *host, size_t bytes, struct error *error);
  bool (*download)(void *host, const void *source, size_t bytes, struct error *error);
  bool (*copy)(void *target, const void *source, size_t bytes, struct error *error);
  bool (*copy_rows)(const struct rows *rows, struct error *error); // optional
  bool (*compute)(const struct computation *computation, struct scalar *result,
                  struct error *error);
  // Optional. The CPU's takes f32 and f64, and an accelerator's also takes f16 and bf16.
  bool (*multiply)(const struct product *product, struct error *error);
};

extern const struct device device_cpu, device_cuda, device_rocm, device_npu, device_xpu;

// NULL for a type that this build has no table for.
const struct device *device_find(const char *type);

// Writes the prefix, and then 16 bytes in the usual form of a UUID.
void device_set_uuid(struct device_description *description, const char *prefix, const void *bytes);

bool device_copy_each_row(const struct device *device, const struct rows *rows,
                          struct error *error);
