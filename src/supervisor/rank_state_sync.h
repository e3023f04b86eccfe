// Keeps each node's copy of the other nodes' ranks up to date: which have ended, are stopped or are
// in a guard. A spoke tells the hub of its own ranks, and the hub tells every spoke of all ranks.
#pragma once

#include "supervisor/peer.h"

// Only for a job of several nodes.
bool rank_state_sync_start(struct error *error);
// Takes a message about gates, states or waits. Such messages are applied in the order of arrival.
void rank_state_sync_receive(struct peer *peer, const union message *message);
// Call it when a rank's state has changed in the control memory. The change is sent shortly.
void rank_state_sync_note_change(void);
// Sends all changes at once.
void rank_state_sync_flush(void);
