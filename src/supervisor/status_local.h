// Finding out where each rank of this node is: for a report, a notice or `distrun status`.
#pragma once

#include "supervisor/rank.h"

// Called with the link that asked, after a rank_status for each rank has been sent on it.
typedef void status_done(struct link *link);

void status_local_prepare(void);

enum status_depth {
  STATUS_BRIEF, // what is known without disturbing any rank
  STATUS_FULL,
  // This wakes ranks that are stopped or asleep, so that they answer. Each rank that has answered
  // then stays where it is until status_local_release.
  STATUS_FINAL,
};

void status_local_query(struct link *link, enum status_depth depth, status_done *done);
void status_local_release(void);
// Forgets the queries of a link.
void status_local_cancel(const struct link *link);

// Tells the owner of the job that a rank has ended, and where it was. `crash` is the stack at
// which its Python process has crashed.
void status_local_report_exit(struct rank *rank, int wait_status, struct field crash);

// A query takes native stacks for at most this much longer.
#define STATUS_NATIVE_MS_PER_RANK 60
