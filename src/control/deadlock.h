// The wait graph, which says which ranks each blocked rank waits for. It proves deadlocks, and
// finds the ranks that caused a timeout.
#pragma once

#include "control/gate.h"

// A rank calls this when its script waits at `gate`, and it has tried all its work and moved
// nothing. Unless `any` is empty, the rank waits for any one of those ranks, and the gate is only
// where it hears of a deadlock.
void deadlock_note_blocked(const struct gate *gate, struct rank_range any);
// A rank calls this when any of its work has moved.
void deadlock_note_moving(void);
// A rank calls this when a wait that began at `since` has ended in `timeout`. It must do so before
// it calls deadlock_note_moving.
void deadlock_note_timeout(const struct failure *timeout, uint64_t since);

// Appends to `awaited`, as ints, the world ranks that one of this node's ranks waits for. Returns
// the version of that rank's wait state, or 0 if the rank is not blocked.
uint64_t deadlock_list_awaited(int slot, struct buffer *awaited);
// For a wait that began at `since` and has timed out, follows the graph from the culprits of
// `timeout`, and adds the ranks at which the graph ends as its origins.
// `gate` is where the caller itself has waited, or NULL.
void deadlock_add_origins(struct failure *timeout, uint64_t since, const struct gate *gate);

// Adds every stopped rank as an origin, and returns whether there was one.
bool deadlock_add_stopped_origins(struct failure *timeout);

// Only one thread on each node may call the functions below.

// What a rank waited for when the graph was last read. The hub fills in the mirrors' entries
// itself.
struct deadlock_wait {
  uint64_t version; // of the rank's wait state; 0 unless the rank is blocked
  // World ranks, as ints. A rank that has just timed out still awaits the cause of that.
  struct buffer awaited;
  bool is_any;       // one of them is enough
  bool may_be_freed; // the search has found one of them that is outside its cycle
  bool is_multi_node;
  // At a group's gate on several nodes, `awaited` has only the ranks of the waiter's own node. The
  // hub looks the others up, and puts those that count for a proof into `edges`.
  bool is_at_group_gate;
  uint64_t key;
  uint32_t sync_seq;
  const struct buffer *edges;
};
struct deadlock_wait *deadlock_wait_of(int slot);

// Reads the waits of the node's own ranks.
void deadlock_read(void);
// Takes the world ranks of a proven cycle. For each one that is on this node, fails the gate at
// which it waits.
void deadlock_fail(const int *ranks, size_t count);
// Calls `on_proof` with the world ranks of each cycle of the graph that is now proven.
void deadlock_search_graph(void (*on_proof)(const int *ranks, size_t count));
// Reads the graph, and searches it.
void deadlock_search(void (*on_proof)(const int *ranks, size_t count));
