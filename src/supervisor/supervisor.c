// Setting a job up on one node. The supervisor has a session of its own, so that the terminal's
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
#include "supervisor/external_rank.h"
#include "supervisor/job.h"
#include "supervisor/job_socket.h"
#include "supervisor/rank_state_sync.h"
#include "supervisor/route.h"
#include "supervisor/status_local.h"
#include "supervisor/tick.h"
#include "supervisor/timeline.h"

static pid_t owner_pid;
static bool pipes_output;
static struct shared_frame
    *nodes; // its ties are opened along with the job, so that no frame comes early

static void on_output_error(const struct destination *destination) {
  struct error error;
  error_set(&error, "cannot write %s: %s", destination->name, strerror(destination->error));
  job_abort(destination->error == EPIPE ? 128 + SIGPIPE : 1, error.text, -1);
}

static void reap(uv_signal_t *handle, int number) {
  int status;
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    for (int i = 0; i < job.announced; i++) {
      if (job.ranks[i].pid != pid) {
        continue;
      }
      atomic_store(&control.shared->ranks[i].stopped_since, WIFSTOPPED(status) ? clock_now() : 0);
      if (WIFEXITED(status) || WIFSIGNALED(status)) {
        link_finish(&job.ranks[i].link);
        job_end_rank(&job.ranks[i], status);
      }
    }
  }
  job_go_on();
}

static bool make_node(int usable_cores, const char *trace, struct error *error) {
  peers.layout.usable_cores = usable_cores;
  job.control_descriptor = control_create(&peers.layout, error);
  if (job.control_descriptor < 0) {
    return false;
  }
  control.shared->supervised = true;
  control.shared->supervisor_pid = getpid();
  control.shared->grace = job.grace_ms * CLOCK_MILLISECOND;
  text_format(control.shared->address, sizeof control.shared->address, "%s",
              peers.address ? peers.address : "");
  tick_start();
  return (!peers.count || rank_state_sync_start(error)) &&
         (!*trace || timeline_start(trace, error));
}

static void begin_job(struct frame *frame) {
  job.size = peers.layout.world_size = (int)frame_number(frame);
  if (nodes) {
    struct frame fields = frame_in(&nodes->frame);
    peer_open_all(&fields, route_from_peer, route_on_peer_close);
  }
  PEERS_EACH(peer) { job.running += peer->running; }
  int usable_cores = (int)frame_number(frame);
  job.grace_ms = (uint64_t)frame_number(frame);
  job.keep_going = frame_number(frame);
  bool tag_stdout = frame_number(frame);
  bool tag_stderr = frame_number(frame);
  job.notice_after = (uint64_t)frame_number(frame) * CLOCK_MILLISECOND;
  job.is_singleton = frame_number(frame);
  const char *trace = frame_field(frame).data;
  bool is_several = peers.layout.world_size > 1;
  pipes_output = frame_number(frame) || is_several || peers.is_spoke;
  output_start(is_several || tag_stderr, tag_stdout, tag_stderr, frame_field(frame).data);
  job.has_external_ranks = frame_number(frame);
  if (peers.is_spoke) {
    output_count_on(&peers.all->link, peers.started_by_owner, peers.hub_has_terminal);
  }
  job.ranks = memory_zeroed((size_t)job.size, sizeof *job.ranks);
  status_local_prepare(job.ranks, &job.program);
  struct error error;
  if (!make_node(usable_cores, trace, &error)) {
    job_abort(1, error.text, -1);
  }
}

static void add_rank(struct frame *frame) {
  if (job.phase > AWAITING_PEER_FAILURES || job.announced == job.size || !control.shared) {
    return;
  }
  struct rank *rank = &job.ranks[job.announced];
  rank->slot = job.announced++;
  rank->rank = rank_shared(rank)->rank;
  rank->link = (struct link){.on_frame = route_from_rank, .context = rank};
  struct error error;
  int status = 0;
  if (job.has_external_ranks) {
    external_rank_watch(rank, (pid_t)frame_number(frame));
  } else {
    status = rank_start(rank, &job.program, frame, job.control_descriptor, pipes_output, &error);
  }
  if (status == 0) {
    job.running++;
  } else {
    job_abort(status, error.text, -1);
  }
}

static void abandon(struct link *owner) { job_abandon(); }

static void on_owner_frame(struct link *owner, struct frame *frame) {
  switch (frame->type) {
  case FRAME_NODES:
    nodes = shared_frame_copy(*frame);
    break;
  case FRAME_JOB:
    begin_job(frame);
    break;
  case FRAME_ABOUT:
    if (control.shared) {
      job_socket_listen(frame_field(frame).data, frame);
    }
    break;
  case FRAME_PROGRAM:
    rank_read_program(&job.program, frame);
    break;
  case FRAME_RANK:
    add_rank(frame);
    break;
  case FRAME_KILL:
    job_abandon();
    break;
  default:
    route_order(frame);
  }
}

// The owner's death comes as SIGHUP too, since a process that it forked may hold its link open.
static void on_signal(uv_signal_t *handle, int number) {
  if (getppid() != owner_pid) {
    job_abandon();
  } else if (number != SIGUSR1 && number != SIGUSR2) { // the owner passes those on, once
    job_interrupt(number, "");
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
  owner_pid = getppid();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  process_raise_descriptor_limit();
  job_prepare();
  watch_signals();
  writer_start((struct writer_events){on_output_error, job_on_output_progress});
  job.owner = (struct link){
      .on_frame = on_owner_frame, .on_close = abandon, .on_written = job_on_output_progress};
  link_open(&job.owner, owner_descriptor);
  while (job.phase != DONE || (job.owner.open && job.owner.writes_pending > 0)) {
    uv_run(uv_default_loop(), UV_RUN_ONCE);
  }
  _exit(0); // a thread of the pool may be stuck in a write, and exit() would wait for it
}
