// Ranks that another launcher has started. They come to the visitors' socket, and their end is
// known from a FRAME_LEAVE, or else from a pidfd and the word that they have left in the control
// memory.
#pragma once

#include "supervisor/rank.h"

void adoption_begin(struct rank *rank, pid_t pid);
// Takes a visitor's FRAME_ATTACH.
void adoption_attach(struct link *visitor, struct frame *frame);
// Finds the deaths that no pidfd tells of.
void adoption_tick(void);
void adoption_end(struct rank *rank, int wait_status);
