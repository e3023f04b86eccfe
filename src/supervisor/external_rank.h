// Ranks that another launcher has started. Such a rank attaches itself through the job's socket.
// We learn of its end from a leave message. If it sends none, a pidfd tells us that it has ended,
// and the status that it has left in the control memory tells us how.
#pragma once

#include "supervisor/rank.h"

void external_rank_watch(struct rank *rank, pid_t pid);
// Keeps the first message for a rank that has not attached yet, to be sent when it does.
void external_rank_keep_request(struct rank *rank, struct shared_frame *request);
// Makes a client of the job's socket the link of that world rank, and closes the client.
void external_rank_attach(struct link *client, long long world_rank);
// Looks for ranks that have ended, on kernels that have no pidfd.
void external_rank_tick(void);
void external_rank_end(struct rank *rank, int wait_status);
