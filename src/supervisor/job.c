// The phases of a job. A job ends in steps, so that the report can say where every rank was. After
// a failure the other ranks get a moment to notice it, then all are asked where they are, and only
// then are they signalled.
#include "supervisor/job.h"

#include <sys/wait.h>

#include "base/clock.h"
#include "base/descendants.h"
#include "supervisor/checker.h"
#include "supervisor/descriptor_server.h"
#include "supervisor/external_rank.h"
#include "supervisor/log_reader.h"
#include "supervisor/pmi_server.h"
#include "supervisor/pmix_server.h"
#include "supervisor/python_process.h"
#include "supervisor/rank_signals.h"
#include "supervisor/rank_starter.h"
#include "supervisor/rank_state_sync.h"
#include "supervisor/status_cluster.h"
#include "supervisor/timeline.h"

// After a failure, the other ranks get this long to run into it and report where they are.
#define PEER_FAILURES_MS 200
// Once all of them have, they get only this long to print their errors.
#define VICTIMS_MS 30
// How long a node that does not answer may hold up the last comparison of the calls.
#define CHECK_MS 1000
// How long we wait for killed processes. An interrupted job also waits no longer than this for the
// other nodes, and for the reader of its output.
#define LINGER_MS 2000

struct job job;

#define OUTPUT_BACKLOG_LIMIT (8 * MIB)

static uv_timer_t phase_timer;
static int stop_signal;
// A signal or the owner has ended the job, so a quick end matters more than the last of the output.
static bool is_interrupted;
static bool has_failed_rank, has_other_exit, is_grace_over;
static int running_victims;     // the ranks that have raised an error about a lost peer
static uint64_t stopping_since; // by the loop's clock, in milliseconds

void job_prepare(void) { uv_timer_init(uv_default_loop(), &phase_timer); }

static void enter(enum phase phase, uv_timer_cb on_time_up, uint64_t milliseconds) {
  job.phase = phase;
  uv_timer_stop(&phase_timer);
  if (on_time_up) {
    uv_timer_start(&phase_timer, on_time_up, milliseconds, 0);
  }
}

static void end_within(uint64_t milliseconds);

static void end_if_only_victims_run(void) {
  if (has_failed_rank && has_other_exit && !job.keep_going && running_victims >= job.running) {
    end_within(VICTIMS_MS);
  }
}

void job_report(const union message *message) {
  if (message->type == MESSAGE_EXCEPTION && control_find_slot(message->exception.rank) >= 0) {
    running_victims -= checker_has_lost_peer((int)message->exception.rank);
    checker_note_exception(&message->exception);
    running_victims += checker_has_lost_peer((int)message->exception.rank);
    end_if_only_victims_run();
  }
  struct link *link = peers.is_spoke ? &peers.all->link : &job.owner;
  // A policy that cannot keep up misses output, and does not hold the ranks up.
  if (message->type != MESSAGE_RANK_OUTPUT || link->pipe.write_queue_size < OUTPUT_BACKLOG_LIMIT) {
    link_send(link, message);
  }
}

static void finish(uv_timer_t *timer) {
  enter(DONE, NULL, 0);
  link_send(&job.owner, MESSAGE(done));
}

// A spoke waits for the hub to close their link, which shows that the hub has received everything.
static void close_hub_link(uv_timer_t *timer) {
  if (peers.is_spoke && peers.all->link.open) {
    rank_state_sync_flush();
    enter(CLOSING, is_interrupted ? finish : NULL, LINGER_MS);
    peers.all->is_done = true;
    peer_broadcast(MESSAGE(done));
  } else {
    finish(NULL);
  }
}

void job_on_output_progress(void) {
  output_resume();
  PEERS_EACH(peer) {
    for (; peer->owed_credit > 0 && !output_is_behind(); peer->owed_credit--) {
      link_send(&peer->link, MESSAGE(output_credit));
    }
  }
  if (job.phase == FLUSHING && writer_backlog() == 0) {
    close_hub_link(NULL);
  }
}

static void flush_output(uv_timer_t *timer) {
  output_finish();
  enter(FLUSHING, is_interrupted ? close_hub_link : NULL, LINGER_MS);
  job_on_output_progress();
}

static void await_spokes(uv_timer_t *timer) {
  rank_starter_finish_all(LINGER_MS);
  pmi_server_stop();
  pmix_server_stop();
  enter(AWAITING_SPOKES, is_interrupted ? flush_output : NULL, LINGER_MS);
  job_advance();
}

static void end_ranks_behind_wrappers(void) {
  for (int i = 0; i < job.announced; i++) {
    struct rank *rank = &job.ranks[i];
    if (rank->pid && rank->is_reaped && (job.phase > STOPPING || !rank_signals_awaits_any(rank))) {
      job_end_rank(rank, rank->outlasted_grace ? SIGKILL : rank->wait_status);
    }
  }
}

// A shell dies of our signal at once, but the program behind it must get the grace period.
void job_take_wait_status(struct rank *rank, int wait_status) {
  atomic_store(&rank_shared(rank)->stopped_since, WIFSTOPPED(wait_status) ? clock_now() : 0);
  if (!WIFEXITED(wait_status) && !WIFSIGNALED(wait_status)) {
    return;
  }
  link_finish(&rank->link);
  if (job.phase == STOPPING && rank_signals_awaits_any(rank)) {
    rank->is_reaped = true;
    rank->wait_status = wait_status;
  } else {
    job_end_rank(rank, wait_status);
  }
}

void job_advance(void) {
  siginfo_t child;
  end_ranks_behind_wrappers();
  if (job.phase == KILLING && !rank_starter_awaits_any() &&
      (waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) < 0 || !descendants_kill(NULL, 0))) {
    await_spokes(NULL);
  } else if (job.phase == AWAITING_SPOKES && (peers.is_spoke || !peer_any_is_open())) {
    flush_output(NULL);
  } else if (job.phase == CLOSING && !peer_any_is_open()) {
    finish(NULL);
  } else {
    job_finish_if_empty();
  }
}

void job_signal_ranks(int number) {
  if (job.has_external_ranks) {
    return;
  }
  for (int i = 0; i < job.announced; i++) {
    rank_signals_send_to_group(&job.ranks[i], number);
  }
}

// External ranks are only marked as ended here, and are not signalled. If one died now, mpirun or
// srun would kill the whole job before our report is printed.
static void stop_ranks(int number) {
  for (int i = 0; i < job.announced; i++) {
    struct rank *rank = &job.ranks[i];
    rank->stopped_by_us |= rank->pid != 0;
    rank->outlasted_grace = is_grace_over;
    if (job.has_external_ranks) {
      external_rank_end(rank, number);
    } else {
      rank_signals_stop(rank, number);
    }
  }
  job_signal_ranks(SIGCONT); // a stopped process does not act on signals
  status_local_release();
}

void job_kill(void) {
  if (job.phase < KILLING) {
    enter(KILLING, await_spokes, LINGER_MS);
    status_cluster_cancel(&job.owner);
    if (!peers.is_spoke) {
      peer_broadcast(MESSAGE(kill, .is_grace_over = is_grace_over));
    }
    stop_ranks(SIGKILL);
    job_advance();
  }
}

void job_kill_after_grace(void) {
  is_grace_over = job.phase == STOPPING;
  job_kill();
}

static void on_grace_over(uv_timer_t *timer) { job_kill_after_grace(); }

void job_set_grace(uint64_t milliseconds) {
  if (job.phase == STOPPING && milliseconds > job.grace_ms) {
    uint64_t used = uv_now(uv_default_loop()) - stopping_since;
    enter(STOPPING, on_grace_over, milliseconds - size_min(used, milliseconds));
  }
  if (job.phase != STOPPING || milliseconds > job.grace_ms) {
    job.grace_ms = milliseconds;
  }
}

static void stop_with(int number);

// A spoke whose ranks have all ended still keeps their gates and logs, until the hub ends the job.
void job_finish_if_empty(void) {
  bool is_whole_job = !peers.is_spoke && job.announced == job.size;
  if (job.running > 0 || job.phase == CHECKING_CALLS) {
    return;
  }
  if (job.phase == QUERYING_STATUS && checker_is_on()) {
    return; // The answers say whom the ranks awaited.
  }
  if (job.phase > CHECKING_CALLS) {
    job_kill();
  } else if (is_whole_job) {
    stop_with(SIGTERM);
  }
}

void job_stop_ranks(int number) {
  if (job.phase < STOPPING) {
    enter(STOPPING, on_grace_over, job.grace_ms);
    stopping_since = uv_now(uv_default_loop());
    if (!peers.is_spoke) {
      peer_broadcast(MESSAGE(stop, .signal = number, .reason = field_of_text(NULL)));
    }
    stop_ranks(number);
    job_finish_if_empty();
  }
}

static void on_notice_status(struct link *owner) {
  if (job.phase == RUNNING) {
    link_send(owner, MESSAGE(status_done, .is_for_notice = true));
  }
}

// Every node sees the same long wait and asks for a notice, so requests that follow one closely are
// dropped.
void job_request_notice(void) {
  static uint64_t quiet_until;
  bool is_paused = atomic_load(&control.shared->paused_until) == CLOCK_NEVER;
  if (job.phase != RUNNING || is_paused || clock_now() < quiet_until) {
    return;
  }
  quiet_until = clock_now() + job.notice_after / 2;
  if (peers.is_spoke) {
    peer_broadcast(MESSAGE(notice_due));
  } else {
    status_cluster_query(&job.owner, STATUS_FULL, on_notice_status);
  }
}

static void on_final_status(struct link *owner) {
  if (job.phase == QUERYING_STATUS) {
    status_cluster_send_done(owner);
    job_stop_ranks(stop_signal);
  }
}

static void query_final_status(void) {
  if (job.phase != CHECKING_CALLS) {
    return;
  }
  enter(QUERYING_STATUS, NULL, 0);
  if (control.shared && (job.running > 0 || (has_failed_rank && checker_is_on()))) {
    status_cluster_query(&job.owner, STATUS_FINAL, on_final_status);
  } else {
    job_kill();
  }
}

static void on_check_overdue(uv_timer_t *timer) { query_final_status(); }

// A spoke leaves the decision to the hub, unless it has lost the hub.
static void stop_with(int number) {
  if (peers.is_spoke && !peer_any_is_open()) {
    job_stop_ranks(number);
  } else if (!peers.is_spoke && job.phase < CHECKING_CALLS) {
    // A job that has run calls before comparing them may not succeed until they are compared.
    bool may_succeed = job.has_checks_behind && job.running == 0 && !has_failed_rank;
    enter(CHECKING_CALLS, may_succeed && !is_interrupted ? NULL : on_check_overdue, CHECK_MS);
    stop_signal = number;
    checker_flush(query_final_status, may_succeed);
  }
}

static void terminate(uv_timer_t *timer) { stop_with(SIGTERM); }

static void end_within(uint64_t milliseconds) {
  bool is_sooner =
      job.phase == AWAITING_PEER_FAILURES && milliseconds < uv_timer_get_due_in(&phase_timer);
  if (!peers.is_spoke && (job.phase == RUNNING || is_sooner)) {
    enter(AWAITING_PEER_FAILURES, terminate, milliseconds);
  }
}

void job_fail(void) { end_within(0); }

void job_note_failure(void) {
  if (!job.keep_going) {
    end_within(PEER_FAILURES_MS);
  }
}

// A rank that has only lost a peer is a victim. The peer may still be in its exit handlers, or may
// not even have finished raising its exception, so it gets the grace period.
void job_note_exit(int rank, bool has_failed) {
  running_victims -= checker_has_lost_peer(rank);
  bool is_victim = has_failed && checker_has_lost_peer(rank);
  has_failed_rank |= has_failed;
  has_other_exit |= !is_victim;
  if (has_failed_rank && has_other_exit) {
    job_note_failure();
    end_if_only_victims_run();
  } else if (is_victim && !job.keep_going) {
    end_within(size_max(job.grace_ms, PEER_FAILURES_MS));
  }
}

static void note_interruption(void) {
  if (!is_interrupted && job.phase == CHECKING_CALLS) {
    enter(CHECKING_CALLS, on_check_overdue, CHECK_MS);
  }
  if (!is_interrupted && job.phase >= AWAITING_SPOKES && job.phase < DONE) {
    enter(job.phase, job.phase == AWAITING_SPOKES ? flush_output : finish, LINGER_MS);
  }
  is_interrupted = true;
}

void job_interrupt(int number, const char *reason, int node) {
  job_report(MESSAGE(stopping, .signal = number, .reason = field_of_text(reason), .node = node));
  note_interruption();
  stop_with(number);
}

void job_abort(int status, const char *text, int node) {
  job_report(MESSAGE(job_error, .status = status, .text = field_of_text(text), .node = node));
  terminate(NULL);
}

// A spoke closes its link, so the hub reports the node as lost.
void job_abandon(void) {
  note_interruption();
  if (peers.is_spoke) {
    link_close(&peers.all->link);
  }
  job_kill();
}

// The owner is told of the end before the other ranks can see it. So the owner hears of a cause
// before it hears of the failures that follow from it.
void job_end_rank(struct rank *rank, int wait_status) {
  struct buffer crash = {0};
  output_read_now(&rank->outputs[0]);
  output_read_now(&rank->outputs[1]);
  pmi_server_finish(rank);
  python_finish(rank, &crash);
  log_reader_finish(rank);
  status_local_report_exit(rank, wait_status, field_of_buffer(&crash));
  buffer_free(&crash);
  timeline_finish_rank(rank->slot);
  descriptor_server_forget(rank);
  rank->pid = 0;
  job.running--;
  atomic_store(&rank_shared(rank)->state, wait_status ? RANK_FAILED : RANK_EXITED);
  control_wake_all();
  rank_state_sync_note_change();
  job_note_exit(rank->rank, wait_status != 0);
}
