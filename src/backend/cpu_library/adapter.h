// What the host backend needs from a library that moves CPU memory. C++ includes this too.
#pragma once

#include "backend/operation.h"
#include "base/common.h"

// No call is given more than this many bytes for one member.
#define CPU_LIBRARY_CALL_BYTES GIB

// Our kernels, for a library that takes a function: output = first `op` second.
typedef void cpu_library_combine(enum dtype dtype, enum op op, void *output, const void *first,
                                 const void *second, size_t count);

struct cpu_library_members {
  int size, member;
  const int *world_ranks;
  uint64_t key;        // the same on all of them, and on no other communicator
  const char *address; // of this node; empty if the world has no other
};

// All but `abort` and `close` run on a thread of their own, and may block.
struct cpu_library_adapter {
  // What a member must tell each other one between `open` and `connect`. May be 0.
  size_t address_bytes;
  bool (*open)(void **communicator, const struct cpu_library_members *members, char *addresses,
               struct error *error);
  bool (*connect)(void *communicator, const char *addresses, struct error *error);
  // Never gets a reduce_scatter, an average or no data. Every member has an output.
  bool (*run)(void *communicator, const struct operation *operation, cpu_library_combine *combine,
              struct error *error);
  // Sends and receives all the pieces. A member's own is empty.
  bool (*exchange)(void *communicator, const char *input, char *output, const struct piece *pieces,
                   struct error *error);
  // Optional. Makes a call that another thread is inside fail.
  void (*abort)(void *communicator);
  void (*close)(void *communicator);
  // For a library that cannot use our kernels: which reductions `run` gets.
  bool (*reduces)(enum pattern pattern, enum dtype dtype, enum op op);
  bool connects_under_launch_lock; // it deadlocks if a process makes two communicators at once
};
