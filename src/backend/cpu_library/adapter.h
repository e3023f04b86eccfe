// What a blocking library for CPU memory must provide to be a backend. C++ includes this too.
#pragma once

#include "backend/operation.h"
#include "base/common.h"

// No call is given more than this many bytes for one member.
#define CPU_LIBRARY_CALL_BYTES GIB

// Our reduction kernels, for a library that takes a function: output = first `op` second.
typedef void cpu_library_combine(enum dtype dtype, enum op op, void *output, const void *first,
                                 const void *second, size_t count);

struct cpu_library_members {
  int size, member;
  const int *world_ranks;
  uint64_t key;        // the same on all members, and on no other communicator
  const char *address; // this node's; empty in a world of one node
};

// All functions but `abort` and `close` run on a thread of their own, and may block.
struct cpu_library_adapter {
  // The size of the address that each member sends to each other member. May be 0. `open` writes
  // ours for each member to `addresses`, and `connect` is given each member's for us.
  size_t address_bytes;
  bool (*open)(void **communicator, const struct cpu_library_members *members, char *addresses,
               struct error *error);
  bool (*connect)(void *communicator, const char *addresses, struct error *error);
  // Is never given a reduce_scatter, an average or empty data, and is always given an output.
  bool (*run)(void *communicator, const struct operation *operation, cpu_library_combine *combine,
              struct error *error);
  // Sends and receives all the pieces, one for each member. The caller's own piece is empty.
  bool (*exchange)(void *communicator, const char *input, char *output, const struct piece *pieces,
                   struct error *error);
  // Optional. Makes the call that another thread is inside fail.
  void (*abort)(void *communicator);
  void (*close)(void *communicator);
  // Optional, for a library that cannot use our kernels: which reductions `run` may be given.
  bool (*reduces)(enum pattern pattern, enum dtype dtype, enum op op);
  // Set this if the library deadlocks when a process makes two communicators at once.
  bool connects_under_launch_lock;
};
