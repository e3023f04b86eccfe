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

enum cpu_library_direction { CPU_LIBRARY_SEND, CPU_LIBRARY_RECEIVE };

// What a library provides if we use only its sends and receives. Two members have a pair, which is
// their connection, from the first transfer that needs it. point_to_point.h has the collectives.
struct cpu_library_pairs {
  // Makes our end of the pair with `peer`, and writes the address of that end.
  bool (*listen)(void *communicator, int peer, char *address, struct error *error);
  // Is given the address of the peer's end. It may wait until the peer has made the same call.
  bool (*connect)(void *communicator, int peer, const char *address, struct error *error);
  // Starts a message that is not empty. The messages from one member to another that have the same
  // tag match in order.
  // If `post` or `wait` fails, the library has let go of the data of all messages.
  bool (*post)(void *communicator, enum cpu_library_direction direction, int peer, uint64_t tag,
               void *data, size_t bytes, void **message, struct error *error);
  // Waits until the message is complete, and frees it.
  bool (*wait)(void *communicator, void *message, struct error *error);
  // Makes `post` and `wait` fail from now on, also if another thread is inside them. Never waits.
  void (*abort)(void *communicator);
  // Closes all pairs, and makes `listen` and `connect` fail in the same way.
  void (*disconnect)(void *communicator);
};

// All functions but `create` and `close` may block, and may run on any thread.
struct cpu_library_adapter {
  size_t address_bytes; // the size of a pair's address, or of a communicator's id; may be 0
  void *(*create)(const struct cpu_library_members *members);
  void (*close)(void *communicator);

  // A library has either this or the members below.
  const struct cpu_library_pairs *pairs;

  // Optional. Member 0 makes an id, which `connect` is then given on all members.
  bool (*make_id)(char *id, struct error *error);
  bool (*connect)(void *communicator, const char *id, struct error *error);
  // Is never given a reduce_scatter, an average or empty data, and is always given an output.
  bool (*run)(void *communicator, const struct operation *operation, cpu_library_combine *combine,
              struct error *error);
  // Sends and receives all the pieces, one for each member. The caller's own piece is empty.
  bool (*exchange)(void *communicator, const char *input, char *output, const struct piece *pieces,
                   struct error *error);
  // Optional, for a library that cannot use our kernels: which reductions `run` may be given.
  bool (*reduces)(enum pattern pattern, enum dtype dtype, enum op op);
  // Set this if the library deadlocks when a process makes two communicators at once.
  bool connects_in_turn;
};
