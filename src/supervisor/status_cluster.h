// Finding out where the ranks of all nodes are.
#pragma once

#include "supervisor/peer.h"
#include "supervisor/status_local.h"

// Like status_local_query. The ranks of a node that does not answer in time are left out.
void status_cluster_query(struct link *link, enum status_depth depth, status_done *done);
// The depth of a query_status from a client or a spoke, neither of which may end the job.
enum status_depth status_cluster_depth_of(const union message *query_status);
// A status_done callback that only sends the message of that name.
void status_cluster_send_done(struct link *link);
// Takes a query_status, rank_status or status_done message.
void status_cluster_receive(struct peer *peer, const union message *message);
// Call it when a peer's link has closed, so that no query waits for that peer.
void status_cluster_check_complete(void);
void status_cluster_cancel(const struct link *link);
// Sends a rank_status, with what the hub knows of that rank's wait.
void status_cluster_send(struct link *link, const union message *status);
