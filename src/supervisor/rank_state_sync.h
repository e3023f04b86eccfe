// What the supervisors tell each other of their ranks: gates, who has ended or is stopped, and who
// waits for whom.
#pragma once

#include "supervisor/peer.h"

bool rank_state_sync_start(struct error *error);
// Takes a FRAME_GATE, FRAME_STATE, FRAME_WAITS or FRAME_DEADLOCK.
void rank_state_sync_receive(struct peer *peer, struct frame *frame);
// A rank's state has changed in the control memory.
void rank_state_sync_note_change(void);
// Says at once what has changed.
void rank_state_sync_flush(void);
// Searches for deadlocks, on one node too.
void rank_state_sync_tick(void);
