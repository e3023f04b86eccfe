// What a kind of device provides: discovery, memory, and operations on its own tensors.
#pragma once

#include "base/common.h"
#include "core/element.h"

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

enum computation_kind {
  COMPUTE_FILL,      // target = value
  COMPUTE_ARANGE,    // target = 0, 1, 2...
  COMPUTE_RANDOM,    // target = numbers `first`... of the stream `seed`
  COMPUTE_CONVERT,   // target = source, which has `source_dtype`
  COMPUTE_COMBINE,   // target = target `op` source, or `op` value where there is no source
  COMPUTE_SUMMARISE, // result = `op` over target, which is not empty
  COMPUTE_COMPARE,   // result = how many elements of target are not close to source's
};

// An operation on `count` elements of one device. Source and target are the same or apart.
struct computation {
  enum computation_kind kind;
  enum dtype dtype, source_dtype;
  enum op op;
  void *target;
  const void *source;
  size_t count;
  struct scalar value;
  uint64_t seed, first;
  double rtol, atol;
};

// Every call has finished when it returns. `allocate` and `release` may come from any thread.
struct device {
  const char *type;
  bool (*count)(int *count, struct problem *problem);
  bool (*describe)(int index, struct device_description *description, struct problem *problem);
  bool (*allocate)(struct allocation *allocation, size_t bytes, struct problem *problem);
  void (*release)(const struct allocation *allocation);
  bool (*upload)(void *target, const void *host, size_t bytes, struct problem *problem);
  bool (*download)(void *host, const void *source, size_t bytes, struct problem *problem);
  bool (*copy)(void *target, const void *source, size_t bytes, struct problem *problem);
  bool (*compute)(const struct computation *computation, struct scalar *result,
                  struct problem *problem);
};

extern const struct device device_cpu;

// NULL for a type that this build has no table for.
const struct device *device_find(const char *type);
