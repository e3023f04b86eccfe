// The wait graph of all nodes, which the hub gathers. It proves deadlocks between nodes, and tells
// each node where the chains of waits end that leave it.
#pragma once

#include "supervisor/peer.h"

// Call it about ten times a second.
void wait_graph_tick(void);
// Takes a has_waits, query_waits, rank_wait, waits_done, rank_origins or deadlock message.
void wait_graph_receive(struct peer *peer, const union message *message);
// A rank's own node cannot tell whom it awaits at a gate of several nodes. If the hub knows that of
// a wait that has lasted `waited_ms`, it returns those world ranks as ints, and otherwise NULL.
const struct buffer *wait_graph_awaited(long long rank, long long waited_ms);
