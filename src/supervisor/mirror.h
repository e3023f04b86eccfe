// Gates with members on several nodes. Every such node has a whole copy of the gate, and so has the
// hub. The supervisors carry what the members write to the other copies, so a rank treats a far
// member like a near one.
#pragma once

#include "supervisor/peer.h"

// Opens the doorbell, before any rank starts.
bool mirror_start(struct error *error);
// Applies a gate message, or closes the link of a peer that has sent nonsense. False if the table
// of gates is busy, and the message must be offered again.
bool mirror_receive(struct peer *peer, const struct message_gate *gate);
// Sends all that is known of every gate, so that what is sent next cannot overtake it.
void mirror_flush_all(void);
