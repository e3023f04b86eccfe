// The phases of a job. It ends in steps, so that the report can say where every rank was: the
// others get a moment to meet a failure, all are surveyed, and only then are they signalled.
#include "supervisor/job.h"

#include <sys/wait.h>

#include "base/clock.h"
#include "base/process.h"
#include "supervisor/external_rank.h"
#include "supervisor/kill_descendants.h"
#include "supervisor/rank_state_sync.h"
#include "supervisor/status_cluster.h"
#include "supervisor/timeline.h"

// After a failure, the other ranks get this long to meet it and tell where they are.
#define SETTLE_MS 200
// How long we wait for killed processes, and in a stopped job for nodes and for the output's
// reader.
#define LINGER_MS 2000

struct job job;

static uv_timer_t phase_timer;
static int stop_signal;
static bool
    is_interrupted; // by a signal or by the owner, who then wants an end more than all output

void job_prepare(void) { uv_timer_init(uv_default_loop(), &phase_timer); }

static void enter(enum phase phase, uv_timer_cb on_time_up, uint64_t milliseconds) {
  job.phase = phase;
  uv_timer_stop(&phase_timer);
  if (on_time_up) {
    uv_timer_start(&phase_timer, on_time_up, milliseconds, 0);
  }
}

void job_report(struct shared_frame *shared) {
  link_send(peers.is_spoke ? &peers.all->link : &job.owner, shared);
}

static void say_done(uv_timer_t *timer) {
  enter(DONE, NULL, 0);
  link_send(&job.owner, shared_frame_begin(FRAME_DONE));
}

// A spoke waits for the hub to close their tie, which shows that all has arrived.
static void part(uv_timer_t *timer) {
  if (peers.is_spoke && peers.all->link.open) {
    rank_state_sync_flush();
    enter(CLOSING, is_interrupted ? say_done : NULL, LINGER_MS);
    peers.all->is_done = true;
    peer_send_to_hub(shared_frame_begin(FRAME_DONE));
  } else {
    say_done(NULL);
  }
}

void job_on_output_progress(void) {
  output_resume();
  PEERS_EACH(peer) {
    for (; peer->owed_credit > 0 && !output_is_behind(); peer->owed_credit--) {
      link_send(&peer->link, shared_frame_begin(FRAME_TAKEN));
    }
  }
  if (job.phase == FLUSHING && writer_backlog() == 0) {
    part(NULL);
  }
}

static void flush_output(uv_timer_t *timer) {
  output_finish();
  enter(FLUSHING, is_interrupted ? part : NULL, LINGER_MS);
  job_on_output_progress();
}

static void gather_spokes(uv_timer_t *timer) {
  enter(AWAITING_SPOKES, is_interrupted ? flush_output : NULL, LINGER_MS);
  job_go_on();
}

void job_go_on(void) {
  siginfo_t child;
  if (job.phase == KILLING &&
      (waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) < 0 || !kill_descendants())) {
    gather_spokes(NULL);
  } else if (job.phase == AWAITING_SPOKES && (peers.is_spoke || !peer_any_is_open())) {
    flush_output(NULL);
  } else if (job.phase == CLOSING && !peer_any_is_open()) {
    say_done(NULL);
  } else {
    job_finish_if_empty();
  }
}

void job_signal_ranks(int number) {
  for (int i = 0; i < job.announced && !job.has_external_ranks; i++) {
    rank_signal_group(&job.ranks[i], number);
  }
}

// A launcher ends everything once a rank has died, and that must wait for the report.
static void stop_ranks(int number) {
  for (int i = 0; i < job.announced; i++) {
    job.ranks[i].stopped_by_us |= job.ranks[i].pid != 0;
    if (job.has_external_ranks) {
      external_rank_end(&job.ranks[i], number);
    }
  }
  job_signal_ranks(number);
  job_signal_ranks(SIGCONT); // a stopped process does not act on signals
  status_local_release();
}

void job_kill(void) {
  if (job.phase < KILLING) {
    enter(KILLING, gather_spokes, LINGER_MS);
    status_cluster_cancel(&job.owner);
    if (!peers.is_spoke) {
      peer_broadcast(shared_frame_begin(FRAME_KILL));
    }
    stop_ranks(SIGKILL);
    job_go_on();
  }
}

static void on_grace_over(uv_timer_t *timer) { job_kill(); }

// A spoke without ranks still has their gates to keep, for as long as the job runs.
void job_finish_if_empty(void) {
  if (job.running == 0 &&
      (job.phase > AWAITING_PEER_FAILURES || (job.announced == job.size && !peers.is_spoke))) {
    job_kill();
  }
}

void job_stop_ranks(int number) {
  if (job.phase < STOPPING) {
    enter(STOPPING, on_grace_over, job.grace_ms);
    if (!peers.is_spoke) {
      struct shared_frame *shared = shared_frame_begin(FRAME_SIGNAL);
      frame_add_number(&shared->frame, number);
      frame_add_number(&shared->frame, true);
      peer_broadcast(shared);
    }
    stop_ranks(number);
    job_finish_if_empty();
  }
}

static void say_surveyed(const char *purpose) {
  struct shared_frame *shared = shared_frame_begin(FRAME_SURVEYED);
  frame_add_text(&shared->frame, purpose);
  link_send(&job.owner, shared);
}

static void on_late_survey(struct link *owner) {
  if (job.phase == RUNNING) {
    say_surveyed("late");
  }
}

// All nodes see the same stall, and one notice serves them.
void job_ask_notice(void) {
  static uint64_t quiet_until;
  if (job.phase == RUNNING && clock_now() >= quiet_until) {
    quiet_until = clock_now() + job.notice_after / 2;
    peers.is_spoke ? peer_send_to_hub(shared_frame_begin(FRAME_LATE))
                   : status_cluster_query(&job.owner, false, on_late_survey);
  }
}

static void on_last_survey(struct link *owner) {
  if (job.phase == QUERYING_STATUS) {
    say_surveyed("end");
    job_stop_ranks(stop_signal);
  }
}

static void stop_with(int number) {
  if (peers.is_spoke && !peer_any_is_open()) {
    job_stop_ranks(number);
  } else if (!peers.is_spoke && job.phase < QUERYING_STATUS) {
    enter(QUERYING_STATUS, NULL, 0);
    stop_signal = number;
    if (job.running > 0 && control.shared) {
      status_cluster_query(&job.owner, true, on_last_survey);
    } else {
      job_kill();
    }
  }
}

static void terminate(uv_timer_t *timer) { stop_with(SIGTERM); }

void job_note_failure(void) {
  if (!job.keep_going && !peers.is_spoke && job.phase == RUNNING) {
    enter(AWAITING_PEER_FAILURES, terminate, SETTLE_MS);
  }
}

static void note_interruption(void) {
  if (!is_interrupted && job.phase >= AWAITING_SPOKES && job.phase < DONE) {
    enter(job.phase, job.phase == AWAITING_SPOKES ? flush_output : say_done, LINGER_MS);
  }
  is_interrupted = true;
}

void job_interrupt(int number, const char *reason) {
  struct shared_frame *shared = shared_frame_begin(FRAME_STOPPING);
  frame_add_number(&shared->frame, number);
  frame_add_text(&shared->frame, reason);
  job_report(shared);
  note_interruption();
  stop_with(number);
}

void job_abort(int status, const char *text, int from_node) {
  struct shared_frame *shared = shared_frame_begin(FRAME_PROBLEM);
  frame_add_number(&shared->frame, status);
  frame_add_text(&shared->frame, text);
  if (from_node >= 0) {
    frame_add_number(&shared->frame, from_node);
  }
  job_report(shared);
  terminate(NULL);
}

// To the hub, a spoke that gives up by itself is lost.
void job_abandon(void) {
  note_interruption();
  if (peers.is_spoke) {
    link_close(&peers.all->link);
  }
  job_kill();
}

static void report_exit(const struct rank *rank, int status) {
  struct shared_frame *shared = shared_frame_begin(FRAME_EXITED);
  frame_add_number(&shared->frame, rank->rank);
  frame_add_number(&shared->frame, rank->pid);
  frame_add_number(&shared->frame, process_exit_code(status));
  frame_add_number(&shared->frame, WIFSIGNALED(status) ? WTERMSIG(status) : 0);
  frame_add_number(&shared->frame, rank->stopped_by_us);
  survey_add_last_place(&shared->frame, rank->slot);
  const struct buffer *errors = &rank->outputs[1].end;
  frame_add(&shared->frame, errors->data ? errors->data : "", status ? errors->length : 0);
  job_report(shared);
}

// Peers learn of an end only after the owner has, so the owner hears of a cause before its effects.
void job_end_rank(struct rank *rank, int wait_status) {
  output_read_now(&rank->outputs[1]);
  report_exit(rank, wait_status);
  timeline_finish_rank(rank->slot);
  rank->pid = 0;
  job.running--;
  atomic_store(&rank_shared(rank)->state, wait_status ? RANK_FAILED : RANK_EXITED);
  control_wake_all();
  rank_state_sync_note_change();
  if (wait_status != 0) {
    job_note_failure();
  }
}
