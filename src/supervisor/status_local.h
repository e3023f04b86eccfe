// Finding out where every rank is: for a report, a notice or `distrun status`.
#pragma once

#include "supervisor/rank.h"

// Called with the link that asked, after it has been sent a FRAME_WHERE for each rank.
typedef void status_done(struct link *link);

// `ranks` has one entry for each rank of the node. Only Lua ranks can be asked about their script.
void status_local_prepare(struct rank *ranks, const struct program *program);

// In a `final` survey, ranks that are stopped or asleep are woken to answer, and every rank that
// has answered stays where it is until status_local_release.
void status_local_query(struct link *link, bool final, status_done *done);
void status_local_release(void);
// Forgets what a link has asked.
void status_local_cancel(const struct link *link);

// Adds a rank's place to a frame, as base/frame.h lists it, with its last words if it left any.
void survey_add_last_place(struct buffer *frame, int slot);
