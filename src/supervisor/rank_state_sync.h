// What the supervisors tell each other of their ranks: gates, who has ended or is stopped, and who
// waits for whom.
#pragma once

#include "supervisor/peer.h"

bool gossip_start(struct problem *problem);
// Takes a FRAME_GATE, FRAME_STATE, FRAME_WAITS or FRAME_DEADLOCK.
void gossip_receive(struct tie *tie, struct frame *frame);
// A rank's state has changed in the control memory.
void gossip_note_change(void);
// Says at once what has changed.
void gossip_flush(void);
// Searches for deadlocks, on one node too.
void gossip_tick(void);
