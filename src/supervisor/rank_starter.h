// A rank whose parent is not the supervisor, but the process that another launcher has started for
// it. See base/starter.h.
#pragma once

#include "base/process.h"
#include "supervisor/rank.h"

// Connects to the rank's starter. Returns false with errno set.
bool rank_starter_connect(struct rank *rank, const char *socket_name);

// The rest also works for a rank without a starter.

// Writes the path under /proc by which the rank can open one of our descriptors.
void rank_starter_share(const struct rank *rank, int descriptor, char *path, size_t capacity);
// The number by which the rank can inherit one of our descriptors, or -1 with errno set.
int rank_starter_lend(const struct rank *rank, int descriptor);
// Like process_start, with descriptors from rank_starter_lend.
pid_t rank_starter_start(struct rank *rank, const struct process_options *options);
// Whether a starter has yet to report the end of its rank.
bool rank_starter_awaits_any(void);
// Has the starters kill what their ranks have left behind, and waits up to that long for it. Such a
// process may hold a port or a GPU that the next attempt needs.
void rank_starter_finish_all(uint64_t milliseconds);
