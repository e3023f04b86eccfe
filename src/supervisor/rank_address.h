// The addresses at which ranks listen for links from other nodes. The hub hears of all of them, and
// a node is told only those that its ranks ask for.
#pragma once

#include "supervisor/peer.h"

// One of this node's ranks has begun to listen.
void rank_address_publish(int slot);
// One of this node's ranks needs the address of the rank in `slot`.
void rank_address_find(int slot);
// Takes a rank_address or query_address message.
void rank_address_receive(struct peer *peer, const union message *message);
