// Keeps each node's copy of the states of all ranks up to date: whether each has ended, is stopped,
// or is in a guard.
#pragma once

#include "supervisor/peer.h"

// Only for a job of several nodes.
void rank_state_sync_start(void);
// Sends the changes soon. Changes that come close together travel as one message.
void rank_state_sync_note_change(void);
// Sends the changes now.
void rank_state_sync_flush(void);
void rank_state_sync_receive(const struct peer *peer, const struct message_rank_states *changes);
