// The processes that descend from this one, which must be a subreaper.
#pragma once

#include <sys/types.h>

#include "base/common.h"

// Kills our children but for those that are spared. Their children then become ours, so call it
// again after reaping. Returns false if there was none to kill.
bool descendants_kill(const pid_t *spared, size_t spared_count);

// Appends the pid_t of each living process of a group to `members`. If `leader_of_helpers` is not
// 0, that process counts as a member, and its descendants do not.
void descendants_list_group(pid_t group, pid_t leader_of_helpers, struct buffer *members);
// Follows wrappers, such as shells, that only wait for a child. Returns the process that does the
// work.
pid_t descendants_find_worker(pid_t pid);
bool descendants_is_alive(pid_t pid);
// Returns 0 if the process is gone.
pid_t descendants_parent_of(pid_t pid);
