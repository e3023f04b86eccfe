// The messages that pass through a supervisor, on their way between the owner, the ranks and the
// other nodes.
#pragma once

#include "supervisor/peer.h"

// Takes a message that the owner has sent for the ranks.
void route_from_owner(const union message *message);
void route_from_rank(struct link *link, const union message *message);
void route_from_peer(struct link *link, const union message *message);
void route_on_peer_close(struct peer *peer, enum peer_close_reason reason);
