// A survey of the ranks of all nodes.
#pragma once

#include "supervisor/peer.h"
#include "supervisor/status_local.h"

// Like status_local_query. The ranks of a node that does not answer in time are left out.
void status_cluster_query(struct link *link, bool final, status_done *done);
// Takes a FRAME_SURVEY, FRAME_WHERE or FRAME_SURVEYED.
void status_cluster_receive(struct peer *peer, struct frame *frame);
// Stops waiting for a tie that has closed.
void status_cluster_check_complete(void);
void status_cluster_cancel(const struct link *link);
