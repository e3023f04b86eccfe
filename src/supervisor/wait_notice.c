// Timing the notices about late ranks.
#include "supervisor/wait_notice.h"

#include "base/clock.h"
#include "control/control.h"

// Time in which the whole job was suspended does not count.
static uint64_t stalled_for(const struct rank *rank, uint64_t now) {
  uint64_t since = atomic_load(&rank_shared(rank)->stopped_since);
  if (!since) {
    since = atomic_load(&rank_shared(rank)->last_call.waiting_since);
  }
  if (!since || !rank->pid) {
    return 0;
  }
  since = size_max(since, atomic_load(&control.shared->paused_until));
  return since < now ? now - since : 0;
}

bool wait_notice_is_due(struct rank *ranks, uint64_t interval) {
  uint64_t now = clock_now();
  bool is_due = false;
  for (int i = 0; i < control.shared->size; i++) {
    uint64_t stalled = stalled_for(&ranks[i], now);
    bool is_same_stall = ranks[i].noticed_at > now - stalled;
    uint64_t when_noticed = is_same_stall ? stalled - (now - ranks[i].noticed_at) : 0;
    is_due |=
        stalled >= interval && stalled >= 2 * when_noticed && stalled - when_noticed >= interval;
  }
  if (!is_due) {
    return false;
  }
  for (int i = 0; i < control.shared->size; i++) {
    ranks[i].noticed_at = now;
  }
  return true;
}
