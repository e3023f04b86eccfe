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
  size_t bytes;
  int size, member, device;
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
// Waits for all members. Returns false if two of them have the same device and `host`.
bool fabric_join(struct fabric *fabric, struct fabric_id id, int size, int member,
                 const char *host);
// Waits until the fabric's operations have finished, or have stopped after an abort.
void fabric_leave(struct fabric *fabric);

// Like NCCL, a reduction rounds to the dtype at each step, and an average scales each input.
void fabric_enqueue(struct fabric *fabric, struct operation operation, void *stream);
void fabric_enqueue_moves(struct fabric *fabric, const struct fabric_move *moves, size_t count,
                          void *stream);
