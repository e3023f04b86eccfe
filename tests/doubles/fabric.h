// What the doubles of collective libraries share: communicators whose operations really move data
// between processes, on the device's stream, and check the rules that all such libraries have.
#pragma once

#include <stdatomic.h>

#include "backend/stream/adapter.h"
#include "double.h"

struct fabric_id {
  int pid, descriptor; // they locate the shared memory in which the members meet
};

struct fabric {
  struct fabric_memory *memory;
  uint64_t uid; // the same on all members
  int size, member, device;
  bool overlaps; // its operations may run beside those of other fabrics, as the library orders them
  atomic_bool aborted;
  atomic_bool peer_died;
  atomic_int operations; // enqueued and not finished
};

// One send or receive, in bytes of device memory.
struct fabric_move {
  char *data;
  size_t bytes;
  int peer;
  bool receives;
};

struct fabric_id fabric_new_id(void);
// A member joins, and then polls until all have.
void fabric_join(struct fabric *fabric, struct fabric_id id, int size, int member,
                 const char *host);
bool fabric_has_joined(const struct fabric *fabric);
// Whether two members have the same device and `host`.
bool fabric_has_duplicates(const struct fabric *fabric);
// Marks a connection of ours, and returns whether `peer` has marked it too, or all members for -1.
#define FABRIC_CONNECTION_LIMIT 1024
bool fabric_connect(struct fabric *fabric, int own, int peer, int theirs);
// Waits until the fabric's operations have finished, or have stopped after an abort. Freeing its
// memory also waits for whatever else is running on the device.
void fabric_leave(struct fabric *fabric);

// How many operations of this process have begun and not finished.
int fabric_count_running(void);

// Like NCCL, a reduction rounds to the dtype at each step, and an average scales each input.
void fabric_enqueue(struct fabric *fabric, struct operation operation, void *stream);
void fabric_enqueue_moves(struct fabric *fabric, const struct fabric_move *moves, size_t count,
                          void *stream);
