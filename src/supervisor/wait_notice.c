// Timing the notices about late ranks.
#include "supervisor/wait_notice.h"

#include "base/clock.h"
#include "control/control.h"
#include "supervisor/checker.h"
#include "supervisor/job.h"
#include "supervisor/mpi_world.h"
#include "supervisor/rank_activity.h"

// Time in which the whole job was suspended does not count. A `since` of 0 means no wait.
static bool is_due(uint64_t since, uint64_t noticed_at, uint64_t interval) {
  uint64_t now = clock_now();
  uint64_t began = size_max(since, atomic_load(&control.shared->paused_until));
  if (!since || began >= now) {
    return false;
  }
  uint64_t waited = now - began;
  uint64_t when_noticed = noticed_at > began ? noticed_at - began : 0;
  return waited >= interval && waited >= 2 * when_noticed && waited - when_noticed >= interval;
}

static uint64_t stalled_since(const struct rank *rank) {
  uint64_t since = atomic_load(&rank_shared(rank)->stopped_since);
  if (!rank->pid) {
    return 0;
  }
  return since ? since : atomic_load(&rank_shared(rank)->last_call.waiting_since);
}

bool wait_notice_is_due(const struct rank *ranks, uint64_t interval) {
  static uint64_t noticed_at;
  bool any_is_due = is_due(checker_waiting_since(), noticed_at, interval);
  for (int i = 0; i < control.shared->size; i++) {
    any_is_due |= is_due(stalled_since(&ranks[i]), noticed_at, interval);
  }
  // The calls of MPI are not seen, so the owner looks at the stacks of a silent job. It gives a
  // notice only if two looks agree, and so the first comes early.
  if (!job.program.is_lua && mpi_world_is_in_use()) {
    any_is_due |= is_due(clock_now() - activity_idle_for(), noticed_at, interval / 2);
  }
  if (any_is_due) {
    noticed_at = clock_now();
  }
  return any_is_due;
}
