// A survey of the ranks of all nodes.
#pragma once

#include "supervisor/peer.h"
#include "supervisor/status_local.h"

// Like survey_start. The ranks of a node that does not answer in time are left out.
void census_start(struct link *link, bool final, survey_done *done);
// Takes a FRAME_SURVEY, FRAME_WHERE or FRAME_SURVEYED.
void census_receive(struct tie *tie, struct frame *frame);
// Stops waiting for a tie that has closed.
void census_note_end(void);
void census_cancel(const struct link *link);
