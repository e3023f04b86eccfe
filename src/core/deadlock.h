// Proof of deadlock from the wait graph of a node.
#pragma once

#include "core/gate.h"

// A rank's side: its script waits at `gate` and none of its work can move; or something has moved.
void deadlock_note_blocked(const struct gate *gate);
void deadlock_note_moving(void);

// Reads the graph once. When the readings prove a cycle, fails the gates at which it waits.
// Only one thread on the node may call it.
void deadlock_search(void);
