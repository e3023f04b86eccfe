// Links from this rank straight to ranks on other nodes. Each is one TCP connection, made at first
// use, whose frames are authenticated and encrypted with a key that follows from the job's key.
//
// A thread of this file serves the links while the script computes or sleeps. So a rank accepts
// links and answers messages whatever its script does.
#pragma once

#include "base/message.h"
#include "control/control.h"

// Takes a message from the rank in `slot`. It runs under the lock, on any thread, and may send.
typedef void rank_link_handler(int slot, const union message *message);

// Listens on this node's address, and tells the supervisor the port.
bool rank_link_start(rank_link_handler *handler, struct error *error);
// Waits briefly until all that we have sent has arrived, and closes every link. A process
// that ends does the same by itself.
void rank_link_stop(void);
// A thread calls this before it sleeps, so that a message wakes it at once.
void rank_link_before_sleep(void);

// All functions below need the lock.
void rank_link_lock(void);
void rank_link_unlock(void);

// Handles all messages that have arrived.
void rank_link_poll(void);
// Whether the link is established, or was until it broke. If not, this begins to make it.
bool rank_link_is_ready(int slot);
// Whether the link has closed, so that no more messages will come from that rank.
bool rank_link_is_closed(int slot);
// Never waits. Messages arrive in order, and those for a closed link are dropped.
void rank_link_send(int slot, const union message *message);
// Whether that rank's host has acknowledged all that we have sent to it.
bool rank_link_has_delivered(int slot);
// The same for all ranks that have not ended. The probes of rank_link_probe do not count.
bool rank_link_has_delivered_all(void);
// A slow wait calls this now and then. It tests the links to each node, and names the one that has
// been silent for longest in this rank's slot.
void rank_link_probe(uint64_t now, uint64_t waited);
