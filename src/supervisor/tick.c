// The supervisor's periodic work.
#include "supervisor/tick.h"

#include "base/clock.h"
#include "supervisor/external_rank.h"
#include "supervisor/job.h"
#include "supervisor/rank_activity.h"
#include "supervisor/rank_state_sync.h"
#include "supervisor/wait_graph.h"
#include "supervisor/wait_notice.h"

#define TICK_MS 100
// How many fast calls of a rank get their line looked up in one tick; see struct last_call.
#define LOOKUPS_PER_TICK 256

static uv_timer_t timer;

static void allow_lookups(void) {
  for (int i = 0; i < job.size; i++) {
    atomic_store(&control.shared->ranks[i].last_call.lookups_left, LOOKUPS_PER_TICK);
  }
}

static void tick(uv_timer_t *handle) {
  rank_state_sync_flush();
  wait_graph_tick();
  external_rank_tick();
  activity_tick();
  if (job.phase == STOPPING) { // A process behind a wrapper may end without a signal to us.
    job_advance();
  }
  allow_lookups();
  if (job.notice_after && wait_notice_is_due(job.ranks, job.notice_after)) {
    job_request_notice();
  }
}

void tick_start(void) {
  allow_lookups();
  uv_timer_init(uv_default_loop(), &timer);
  uv_timer_start(&timer, tick, TICK_MS, TICK_MS);
}

void tick_pause(bool is_paused) {
  atomic_store(&control.shared->paused_until, is_paused ? CLOCK_NEVER : clock_now());
  allow_lookups();
  if (is_paused) {
    uv_timer_stop(&timer);
  } else {
    uv_timer_again(&timer);
  }
}
