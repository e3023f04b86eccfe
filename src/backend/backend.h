// The table of functions that every backend provides, and the descriptor of the data movement (a
// transfer) that a backend is asked for. backend.c lists the backends.
#pragma once

#include <sys/queue.h>

#include "backend/operation.h"
#include "control/gate.h"
#include "device/device.h"

struct span {
  char *data;
  size_t bytes;
  uint64_t heap_offset; // where the node's other ranks can map it, or DEVICE_NOT_SHARED
};

// What goes with a call on a device from the script's call until the device has finished it.
struct launch {
  bool is_issued;
  bool is_async;
  bool is_alone; // the script waits for it, and has no other work pending
  bool is_send;
  bool has_inputs_marked;
  bool awaits_turn;   // all members have come; see backend/launch_order.h
  bool is_unfinished; // the library has been given it
  bool is_in_flight;  // its request has ended without waiting for the device; see core/in_flight.h
  void *inputs_ready; // an event, or NULL if the main stream was idle
  void *finished;     // an event
  TAILQ_ENTRY(launch) unlaunched; // see backend/launch_order.h
};

// A benchmark runs a transfer `count` times under the device's timer. Run i has its input and
// output `stride` * (i % `positions`) bytes further on.
struct repetition {
  size_t count, stride, positions;
};

// The input and the output either do not overlap, or overlap as in the pattern's in-place form:
// they are equal, or the shorter is this member's own part of the longer. A member that receives no
// data has no output.
struct transfer {
  enum pattern pattern;
  enum dtype dtype;
  enum op op;
  int root;
  struct span input, output;
  size_t part;                         // the bytes for or from each member, if the parts are even
  const struct piece *pieces;          // one for each member if they are uneven, and otherwise NULL
  const struct call *call;             // to compare at the gate before any data moves; or NULL
  const struct repetition *repetition; // or NULL
  bool is_encrypted;                   // it moves large objects between nodes; see backend/select.h
  struct launch *launch;               // the request's
  alignas(8) char state[128];          // private to the backend
};

#define BACKEND_THRESHOLD_LIMIT 8

struct backend_status {
  char version[24];    // empty if the library did not load, or does not tell its version
  const char *library; // the file that loaded, or NULL
  struct error reason; // why the backend cannot be used
};

// This rank's position in its world, for a backend's `init`.
struct backend_world {
  int rank, size;
  int local_rank, local_size;
  const char *interface; // the network interface that reaches the other nodes; loopback if none
};

// A table serves one device type. A backend that serves several has one table for each.
struct backend {
  const char *name;              // unique among the tables
  const char *public_name;       // what users call the backend, if that is not `name`
  const struct device *device;   // the device type whose tensors it moves
  const struct backend *on_host; // for backend/staged.h: the CPU library that moves its copies
  bool is_builtin;               // it loads no library, so probing it needs no child process
  bool is_cpu_library;           // it moves CPU tensors through a library; see backend/select.h
  bool is_single_node;           // it cannot serve a world of several nodes
  bool needs_mpi_launcher;       // the ranks' launcher must serve MPI

  // Tells whether the backend can be used on this machine, provided that there is a device for it.
  bool (*probe)(struct backend_status *status);
  // Optional. All ranks of a world of two or more call it together, before their first transfer, if
  // the user has named this backend. It may be called again.
  bool (*init)(const struct backend_world *world, struct error *error);
  // Optional. All ranks call it together at the end of a successful job under another launcher. It
  // does nothing and returns false unless `init` has succeeded.
  bool (*finalize)(void);

  void (*start)(struct gate *gate, struct transfer *transfer);
  // Never waits. Reports a failure through gate_fail.
  enum progress (*poll)(struct gate *gate, struct transfer *transfer);
  // Ends a transfer whose gate has failed. The transfer's buffers are not touched afterwards.
  void (*cancel)(struct gate *gate, struct transfer *transfer);
  // Optional. With it, `cancel` only begins that, and this is polled until it returns true.
  bool (*has_stopped)(struct gate *gate, struct transfer *transfer);

  // Only for a library on a device's stream. `issue` is called on the script's thread as the script
  // makes a call, and `retire` when that call has ended in any way.
  void (*issue)(struct launch *launch);
  void (*retire)(struct launch *launch);
  // Like `start`, on a view of the gate, for a transfer that has been left in flight.
  void (*watch)(struct gate *view, struct transfer *transfer);

  // Optional. Drops what the backend keeps about the ranks of a world that this process leaves.
  void (*leave_world)(void);
  // Optional. Called as the process ends. Returns false if a thread is stuck in the library.
  bool (*before_exit)(void);
  // For the conformance suite: the sizes in bytes past which a group of `size` members changes its
  // algorithm. Returns how many there are.
  int (*algorithm_thresholds)(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]);
};

// Every group can use this backend, since it needs only the gate. The others build on it.
extern const struct backend backend_shm;

// Ends with NULL.
extern const struct backend *const backend_all[];
// Returns NULL if no table has this `name`.
const struct backend *backend_find(const char *name);

// Calls every `finalize`. Returns true if one of them has closed the link to an MPI launcher.
bool backend_finalize_all(void);
// Calls every `leave_world`.
void backend_leave_world(void);
// Calls every `before_exit`. If it returns false, the process must end without running the
// libraries' exit handlers.
bool backend_before_exit_all(void);
