// Frames that pass through a supervisor, on their way between the owner, the ranks and the nodes.
#pragma once

#include "supervisor/peer.h"

// Takes what the owner says to the ranks: FRAME_RUN, _TELL, _SIGNAL, _SUSPEND and _CONSOLE.
void route_order(struct frame *frame);
void route_from_rank(struct link *link, struct frame *frame);
void route_from_peer(struct link *link, struct frame *frame);
void route_on_peer_close(struct peer *peer, const char *close_reason);
