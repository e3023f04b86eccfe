// Finding out where the ranks of all nodes are.
#pragma once

#include "supervisor/peer.h"
#include "supervisor/status_local.h"

// Like status_local_query. The ranks of a node that does not answer in time are left out.
void status_cluster_query(struct link *link, bool is_final, status_done *done);
// A status_done callback that only sends the message of that name.
void status_cluster_send_done(struct link *link);
// Takes a query_status, rank_status or status_done message.
void status_cluster_receive(struct peer *peer, const union message *message);
// Call it when a peer's link has closed, so that no query waits for that peer.
void status_cluster_check_complete(void);
void status_cluster_cancel(const struct link *link);
// Sends a rank_status, with what the hub knows of that rank's wait.
void status_cluster_send(struct link *link, const union message *status);
