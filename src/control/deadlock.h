// Proof of deadlock from the wait graph.
#pragma once

#include "control/gate.h"

// A rank's side: its script waits at `gate` and none of its work can move; or something has moved.
void deadlock_note_blocked(const struct gate *gate);
void deadlock_note_moving(void);
// A wait that began at `since` has ended in this timeout. Comes before deadlock_note_moving.
void deadlock_note_timeout(const struct failure *timeout, uint64_t since);

// Adds the world ranks that one of the node's ranks waits for, as ints. Gives the version of its
// blockage, or 0 if it is not blocked.
uint64_t deadlock_list_awaited(int slot, struct buffer *awaited);
// Follows the graph from the culprits of a wait that began at `since` and has timed out, and adds
// the ranks at its ends as the origins.
void deadlock_add_origins(struct failure *timeout, uint64_t since);

// The rest is for one thread on the node.

// A rank in the latest reading of the graph. The hub fills in those of the mirrors.
struct deadlock_wait {
  uint64_t version;      // 0 unless it is blocked
  struct buffer awaited; // world ranks, as ints
};
struct deadlock_wait *deadlock_wait_of(int slot);

// Reads the waits of the node's own ranks.
void deadlock_read(void);
// Fails the gates at which those of a cycle's world ranks wait that are on this node.
void deadlock_fail(const int *ranks, size_t count);
// Takes a reading, and calls `on_proof` with the world ranks of each cycle that is now proven.
void deadlock_search(void (*on_proof)(const int *ranks, size_t count));
