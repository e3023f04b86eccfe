// The life of a job on one node. The supervisor has a session of its own, so that the terminal's
// signals reach only the owner, and so that it survives the owner's SIGKILL and can clean up.
// It reports facts; the owner words them.
#include "supervisor/supervisor.h"

#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "core/deadlock.h"
#include "supervisor/lateness.h"
#include "supervisor/rank.h"
#include "supervisor/store.h"
#include "supervisor/survey.h"
#include "supervisor/sweep.h"
#include "supervisor/timeline.h"
#include "supervisor/visitor.h"

// After a failure, the other ranks get this long to meet it and tell where they are.
#define SETTLE_MS 200
#define TICK_MS 100
// How many fast calls of a rank get their line looked up in one tick; see struct place.
#define LOOKUPS_PER_TICK 256
// How long we wait for killed processes, and in a stopped job for the reader of the output.
#define LINGER_MS 2000

enum phase { RUNNING, SETTLING, SURVEYING, STOPPING, KILLING, FLUSHING, DONE };

static struct {
  enum phase phase;
  pid_t owner_pid;
  struct link owner;
  int control;
  struct program program;
  struct rank *ranks;
  int size, announced, running;
  uint64_t grace_ms;
  uint64_t notice_after; // 0 for never
  int stop_signal;
  bool keep_going;
  bool pipes_output;
  bool is_lone;     // one script that may run a job of its own
  bool interrupted; // by a signal or by the owner, who then wants an end more than all output
  uv_timer_t phase_timer, tick_timer;
} job;

static void enter(enum phase phase, uv_timer_cb on_time_up, uint64_t milliseconds) {
  job.phase = phase;
  uv_timer_stop(&job.phase_timer);
  if (on_time_up) {
    uv_timer_start(&job.phase_timer, on_time_up, milliseconds, 0);
  }
}

static void say_done(uv_timer_t *timer) {
  enter(DONE, NULL, 0);
  link_send(&job.owner, parcel_begin(FRAME_DONE));
}

static void on_output_progress(void) {
  output_resume();
  if (job.phase == FLUSHING && writer_backlog() == 0) {
    say_done(NULL);
  }
}

static void flush_output(uv_timer_t *timer) {
  output_finish();
  enter(FLUSHING, job.interrupted ? say_done : NULL, LINGER_MS);
  on_output_progress();
}

static void signal_ranks(int number) {
  for (int i = 0; i < job.announced; i++) {
    rank_signal_group(&job.ranks[i], number);
  }
}

static void stop_ranks(int number) {
  for (int i = 0; i < job.announced; i++) {
    job.ranks[i].stopped_by_us |= job.ranks[i].pid != 0;
  }
  signal_ranks(number);
  signal_ranks(SIGCONT); // a stopped process does not act on signals
  survey_release();
}

static void sweep(void) {
  siginfo_t child;
  if (waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) < 0 || !sweep_children()) {
    flush_output(NULL);
  }
}

static void kill_all(uv_timer_t *timer) {
  if (job.phase < KILLING) {
    enter(KILLING, flush_output, LINGER_MS);
    survey_cancel(&job.owner);
    stop_ranks(SIGKILL);
    sweep();
  }
}

static void finish_if_empty(void) {
  if (job.running == 0 && (job.announced == job.size || job.phase > SETTLING)) {
    kill_all(NULL);
  }
}

static void say_surveyed(const char *purpose) {
  struct parcel *parcel = parcel_begin(FRAME_SURVEYED);
  frame_add_text(&parcel->frame, purpose);
  link_send(&job.owner, parcel);
}

static void on_last_survey(struct link *owner) {
  if (job.phase == SURVEYING) {
    say_surveyed("end");
    enter(STOPPING, kill_all, job.grace_ms);
    stop_ranks(job.stop_signal);
  }
}

static void stop_with(int number) {
  if (job.phase < SURVEYING) {
    enter(SURVEYING, NULL, 0);
    job.stop_signal = number;
    if (job.running > 0) {
      survey_start(&job.owner, true, on_last_survey);
    }
    finish_if_empty();
  }
}

static void terminate(uv_timer_t *timer) { stop_with(SIGTERM); }

static void note_interruption(void) {
  if (!job.interrupted && job.phase == FLUSHING) {
    enter(FLUSHING, say_done, LINGER_MS);
  }
  job.interrupted = true;
}

static void interrupt(int number, const char *reason) {
  struct parcel *parcel = parcel_begin(FRAME_STOPPING);
  frame_add_number(&parcel->frame, number);
  frame_add_text(&parcel->frame, reason);
  link_send(&job.owner, parcel);
  note_interruption();
  stop_with(number);
}

static void abort_job(int status, const char *text) {
  struct parcel *parcel = parcel_begin(FRAME_PROBLEM);
  frame_add_number(&parcel->frame, status);
  frame_add_text(&parcel->frame, text);
  link_send(&job.owner, parcel);
  terminate(NULL);
}

static void on_output_error(const struct destination *destination) {
  struct problem problem;
  problem_set(&problem, "cannot write %s: %s", destination->name, strerror(destination->error));
  abort_job(destination->error == EPIPE ? 128 + SIGPIPE : 1, problem.text);
}

static void report_exit(const struct rank *rank, int status) {
  struct parcel *parcel = parcel_begin(FRAME_EXITED);
  frame_add_number(&parcel->frame, rank->rank);
  frame_add_number(&parcel->frame, rank->pid);
  frame_add_number(&parcel->frame, process_exit_code(status));
  frame_add_number(&parcel->frame, WIFSIGNALED(status) ? WTERMSIG(status) : 0);
  frame_add_number(&parcel->frame, rank->stopped_by_us);
  survey_add_last_place(&parcel->frame, rank->local_rank);
  const struct buffer *errors = &rank->outputs[1].end;
  frame_add(&parcel->frame, errors->data ? errors->data : "", status ? errors->length : 0);
  link_send(&job.owner, parcel);
}

// Peers learn of an end only after the owner has, so the owner hears of a cause before its effects.
static void on_rank_exit(struct rank *rank, int status) {
  link_finish(&rank->link);
  output_read_now(&rank->outputs[1]);
  report_exit(rank, status);
  timeline_finish_rank(rank->local_rank);
  rank->pid = 0;
  job.running--;
  atomic_store(&node.shared->ranks[rank->local_rank].state, status ? RANK_FAILED : RANK_EXITED);
  node_wake_all();
  if (status != 0 && !job.keep_going && job.phase == RUNNING) {
    enter(SETTLING, terminate, SETTLE_MS);
  }
}

static void reap(uv_signal_t *handle, int number) {
  int status;
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    for (int i = 0; i < job.announced; i++) {
      if (job.ranks[i].pid != pid) {
        continue;
      }
      atomic_store(&node.shared->ranks[i].stopped_since, WIFSTOPPED(status) ? clock_now() : 0);
      if (WIFEXITED(status) || WIFSIGNALED(status)) {
        on_rank_exit(&job.ranks[i], status);
      }
    }
  }
  if (job.phase == KILLING) {
    sweep();
  } else {
    finish_if_empty();
  }
}

static void on_rank_frame(struct link *link, struct frame *frame) {
  if (frame->type == FRAME_NOTE) { // what the rank has printed comes first
    struct rank *rank = link->context;
    output_catch_up(&rank->outputs[0]);
    output_catch_up(&rank->outputs[1]);
  }
  if (frame->type == FRAME_RESULT || frame->type == FRAME_ERROR || frame->type == FRAME_NOTE) {
    struct parcel *parcel = parcel_begin(frame->type);
    frame_add_number(&parcel->frame, ((const struct rank *)link->context)->rank);
    frame_add_rest(&parcel->frame, frame);
    link_send(&job.owner, parcel);
  } else if (frame->type >= FRAME_STORE_SET && frame->type <= FRAME_STORE_ADD) {
    store_serve(link, frame);
  }
}

static void allow_lookups(void) {
  for (int i = 0; i < job.size; i++) {
    atomic_store(&node.shared->ranks[i].place.lookups_left, LOOKUPS_PER_TICK);
  }
}

static void on_late_survey(struct link *owner) {
  if (job.phase == RUNNING) {
    say_surveyed("late");
  }
}

static void tick(uv_timer_t *timer) {
  deadlock_search();
  allow_lookups();
  if (job.phase == RUNNING && job.notice_after && lateness_is_due(job.ranks, job.notice_after)) {
    survey_start(&job.owner, false, on_late_survey);
  }
}

static void begin_job(struct frame *frame) {
  job.size = (int)frame_number(frame);
  int usable_cores = (int)frame_number(frame);
  job.grace_ms = (uint64_t)frame_number(frame);
  job.keep_going = frame_number(frame);
  bool tag_stdout = frame_number(frame);
  bool tag_stderr = frame_number(frame);
  job.notice_after = (uint64_t)frame_number(frame) * CLOCK_MILLISECOND;
  job.is_lone = frame_number(frame);
  const char *trace = frame_field(frame).data;
  job.pipes_output = frame_number(frame) || job.size > 1;
  output_start(job.size > 1 || tag_stderr, tag_stdout, tag_stderr, frame_field(frame).data);
  job.ranks = memory_zeroed((size_t)job.size, sizeof *job.ranks);
  survey_prepare(job.ranks, &job.program);
  struct problem problem;
  job.control = node_create(job.size, usable_cores, &problem);
  if (job.control < 0 || (*trace && !timeline_start(trace, &problem))) {
    abort_job(1, problem.text);
    return;
  }
  node.shared->supervised = true;
  node.shared->grace = job.grace_ms * CLOCK_MILLISECOND;
  allow_lookups();
  uv_timer_start(&job.tick_timer, tick, TICK_MS, TICK_MS);
}

static void add_rank(struct frame *frame) {
  if (job.phase > SETTLING || job.announced == job.size) {
    return;
  }
  struct rank *rank = &job.ranks[job.announced];
  rank->local_rank = job.announced++;
  rank->link = (struct link){.on_frame = on_rank_frame, .context = rank};
  struct problem problem;
  int status = rank_start(rank, &job.program, frame, job.control, job.pipes_output, &problem);
  if (status == 0) {
    job.running++;
  } else {
    abort_job(status, problem.text);
  }
}

static void pass_run(struct frame *frame) {
  long long target = frame_number(frame);
  struct parcel *parcel = parcel_begin(FRAME_RUN);
  frame_add_rest(&parcel->frame, frame);
  for (int i = 0; i < job.announced; i++) {
    if (target < 0 || target == job.ranks[i].rank) {
      link_share(&job.ranks[i].link, parcel);
    }
  }
  parcel_release(parcel);
}

static void pass_signal(struct frame *frame) {
  int number = (int)frame_number(frame);
  if (frame_number(frame)) {
    interrupt(number, frame_field(frame).data);
    return;
  }
  long long target = frame_number(frame);
  for (int i = 0; i < job.announced; i++) {
    const struct rank *rank = &job.ranks[i];
    if (rank->pid && (target < 0 || target == rank->rank)) {
      // Only Ctrl-C goes to the group: a rank's helpers would die of a warning for the rank.
      number == SIGINT ? rank_signal_group(rank, number) : (void)kill(rank->pid, number);
    }
  }
}

static void suspend(bool suspended) {
  if (node.shared) {
    atomic_store(&node.shared->paused_until, suspended ? CLOCK_NEVER : clock_now());
    // A lone script must get the chance to suspend its own job.
    signal_ranks(!suspended ? SIGCONT : job.is_lone ? SIGTSTP : SIGSTOP);
  }
}

static void serve_console(struct frame *frame) {
  output_divert(frame_number(frame) ? &job.owner : NULL);
  bool stands_still = frame_number(frame);
  if (node.shared) {
    atomic_store(&node.shared->paused_until, stands_still ? CLOCK_NEVER : clock_now());
    allow_lookups();
    stands_still ? uv_timer_stop(&job.tick_timer) : uv_timer_again(&job.tick_timer);
  }
}

static void abandon(struct link *owner) {
  note_interruption();
  kill_all(NULL);
}

static void on_owner_frame(struct link *owner, struct frame *frame) {
  switch (frame->type) {
  case FRAME_JOB:
    begin_job(frame);
    break;
  case FRAME_ABOUT:
    if (node.shared) {
      visitor_listen(frame_field(frame).data, frame);
    }
    break;
  case FRAME_PROGRAM:
    rank_read_program(&job.program, frame);
    break;
  case FRAME_RANK:
    add_rank(frame);
    break;
  case FRAME_RUN:
    pass_run(frame);
    break;
  case FRAME_SIGNAL:
    pass_signal(frame);
    break;
  case FRAME_SUSPEND:
    suspend(frame_number(frame));
    break;
  case FRAME_CONSOLE:
    serve_console(frame);
    break;
  case FRAME_KILL:
    abandon(owner);
    break;
  default:
    break;
  }
}

// The owner's death comes as SIGHUP too, since a process that it forked may hold its link open.
static void on_signal(uv_signal_t *handle, int number) {
  if (getppid() != job.owner_pid) {
    abandon(NULL);
  } else if (number != SIGUSR1 && number != SIGUSR2) { // the owner passes those on, once
    interrupt(number, "");
  }
}

static void watch_signals(void) {
  static const int numbers[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
  static uv_signal_t handles[LENGTH(numbers)];
  for (size_t i = 0; i < LENGTH(numbers); i++) {
    uv_signal_init(uv_default_loop(), &handles[i]);
    uv_signal_start(&handles[i], numbers[i] == SIGCHLD ? reap : on_signal, numbers[i]);
  }
}

_Noreturn void supervisor_run(int owner_descriptor) {
  job.owner_pid = getppid();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  process_raise_descriptor_limit();
  uv_timer_init(uv_default_loop(), &job.phase_timer);
  uv_timer_init(uv_default_loop(), &job.tick_timer);
  watch_signals();
  writer_start((struct writer_events){on_output_error, on_output_progress});
  job.owner =
      (struct link){.on_frame = on_owner_frame, .on_close = abandon, .on_written = output_resume};
  link_open(&job.owner, owner_descriptor);
  while (job.phase != DONE || (job.owner.open && job.owner.writes_pending > 0)) {
    uv_run(uv_default_loop(), UV_RUN_ONCE);
  }
  _exit(0); // a thread of the pool may be stuck in a write, and exit() would wait for it
}
