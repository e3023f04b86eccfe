// Ranks that another launcher has started. They come to the visitors' socket, and their end is
// known from a FRAME_LEAVE, or else from a pidfd and the word that they have left in the control
// memory.
#pragma once

#include "supervisor/rank.h"

void external_rank_watch(struct rank *rank, pid_t pid);
// Takes a visitor's FRAME_ATTACH.
void external_rank_attach(struct link *visitor, struct frame *frame);
// Finds the deaths that no pidfd tells of.
void external_rank_tick(void);
void external_rank_end(struct rank *rank, int wait_status);
