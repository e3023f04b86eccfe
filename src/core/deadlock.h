// Proof of deadlock from the wait graph of a node.
#pragma once

#include "core/gate.h"

// A rank's side: its script waits at `gate` and none of its work can move; or something has moved.
void deadlock_note_blocked(const struct gate *gate);
void deadlock_note_moving(void);

// Lists the world ranks that a blocked rank waits for, and returns how many there are.
int deadlock_list_awaited(int local_rank, int awaited[NODE_RANK_LIMIT]);
// Follows the graph from the culprits of a timeout, and adds the ranks at its ends as the origins.
void deadlock_add_origins(struct failure *timeout);

// Reads the graph once. When the readings prove a cycle, fails the gates at which it waits.
// Only one thread on the node may call it.
void deadlock_search(void);
