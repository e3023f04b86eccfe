// The search for deadlocks among the ranks of all nodes. The hub runs it, on one node too.
#pragma once

#include "supervisor/peer.h"

// Searches once, if every spoke has reported its waits since the last search.
void wait_graph_tick(void);
// Takes a query_waits, rank_wait, waits_done or deadlock message.
void wait_graph_receive(struct peer *peer, const union message *message);
