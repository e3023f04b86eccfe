// Setting a job up on one node. The supervisor has a session of its own, so that the terminal's
// signals reach only the owner, and so that the supervisor can still clean up when the owner is
// killed. The supervisor reports facts, and the owner turns them into words.
#include "supervisor/supervisor.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "supervisor/checker.h"
#include "supervisor/descriptor_server.h"
#include "supervisor/external_rank.h"
#include "supervisor/job.h"
#include "supervisor/job_socket.h"
#include "supervisor/log_reader.h"
#include "supervisor/mpi_world.h"
#include "supervisor/native_stack.h"
#include "supervisor/node_gates.h"
#include "supervisor/pmix_relay.h"
#include "supervisor/python_setup.h"
#include "supervisor/rank_signals.h"
#include "supervisor/rank_state_sync.h"
#include "supervisor/route.h"
#include "supervisor/status_local.h"
#include "supervisor/tick.h"
#include "supervisor/timeline.h"

static pid_t owner_pid;
static bool pipes_output;
// The nodes message is kept until the job message comes. If the peers' links were opened earlier, a
// message could arrive on them before there is a control memory.
static struct shared_frame *nodes;

// The job is worth more than its logs. One warning stands for all logs of the node.
static void warn_of_log(const struct destination *log) {
  static bool has_warned;
  char line[PATH_MAX + 200];
  if (!has_warned) {
    text_format(
        line, sizeof line,
        "distrun: warning: cannot write %s: %s; the job goes on, but its logs are cut short\n",
        log->name, strerror(log->error));
    output_say(line);
  }
  has_warned = true;
}

static void on_output_error(const struct destination *destination) {
  if (destination->is_log) {
    warn_of_log(destination);
    return;
  }
  struct error error;
  error_set(&error, "cannot write %s: %s", destination->name, strerror(destination->error));
  job_abort(destination->error == EPIPE ? 128 + SIGPIPE : 1, error.text, MESSAGE_NONE);
}

static void report_output(int rank, bool is_stderr, struct field bytes) {
  job_report(MESSAGE(rank_output, .rank = rank, .is_stderr = is_stderr, .bytes = bytes));
}

static void reap(uv_signal_t *handle, int number) {
  int status;
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    if (native_stack_release(pid, status)) {
      continue;
    }
    for (int i = 0; i < job.announced; i++) {
      if (job.ranks[i].pid == pid && !job.ranks[i].is_reaped) {
        job_take_wait_status(&job.ranks[i], status);
      }
    }
  }
  job_advance();
}

static bool join_other_nodes(struct error *error) {
  memcpy(control.shared->key, peers.key, sizeof peers.key);
  control.shared->heartbeat = peers.heartbeat;
  control.shared->hub_node = (int)shared_frame_message(nodes).nodes.hub_node;
  rank_state_sync_start();
  return node_gates_start(error);
}

static bool make_control_memory(int usable_cores, const char *trace, struct error *error) {
  peers.layout.usable_cores = usable_cores;
  job.control_descriptor = control_create(&peers.layout, error);
  if (job.control_descriptor < 0) {
    return false;
  }
  control.shared->supervised = true;
  control.shared->keeps_going = job.keep_going;
  control.shared->supervisor_pid = getpid();
  control.shared->grace = job.grace_ms * CLOCK_MILLISECOND;
  text_format(control.shared->address, sizeof control.shared->address, "%s",
              peers.address ? peers.address : "");
  tick_start();
  return (!peers.count || join_other_nodes(error)) && (!*trace || timeline_start(trace, error));
}

static void begin_job(const struct message_job *settings) {
  job.size = (int)settings->rank_count;
  job.grace_ms = (uint64_t)settings->grace_ms;
  job.notice_after = (uint64_t)settings->notice_ms * CLOCK_MILLISECOND;
  job.keep_going = settings->keep_going;
  job.has_checks_behind = settings->has_checks_behind;
  job.takes_native_stacks = settings->observes_stacks;
  job.is_singleton = settings->is_singleton;
  job.has_external_ranks = settings->has_external_ranks;
  job.ranks = memory_zeroed((size_t)job.size, sizeof *job.ranks);
  peers.layout.world_size = job.size;
  if (nodes) {
    union message message = shared_frame_message(nodes);
    peer_open_all(&message.nodes, route_from_peer, route_on_peer_close);
  }
  PEERS_EACH(peer) { job.running += peer->running; }
  pipes_output = settings->pipes_output || peers.is_spoke;
  output_start(settings->holds_lines, settings->has_timestamps);
  output_set_listener(settings->reports_output ? report_output : NULL);
  if (peers.is_spoke) {
    output_set_hub(&peers.all->link, peers.started_by_owner, peers.hub_has_terminal);
  }
  status_local_prepare();
  struct error error;
  if (!make_control_memory((int)settings->usable_cores, settings->trace_path.data, &error)) {
    job_abort(1, error.text, MESSAGE_NONE);
    return;
  }
  python_setup_start(settings->observes_stacks, settings->observes_calls);
  if (job.has_checks_behind && !log_reader_start()) {
    job_abort(1, "the control memory has no room for the call logs of --checks behind",
              MESSAGE_NONE);
  }
  if (!peers.is_spoke &&
      (settings->observes_calls || job.has_checks_behind || settings->stall_timeout_ms)) {
    checker_start(
        (struct checker_limits){(uint64_t)settings->timeout_ms * CLOCK_MILLISECOND,
                                (uint64_t)settings->stall_timeout_ms * CLOCK_MILLISECOND});
  }
}

// Takes a start_rank or watch_rank message, which is for the next rank of this node.
static void add_rank(const union message *message) {
  if (job.phase > AWAITING_PEER_FAILURES || job.announced == job.size || !control.shared) {
    return;
  }
  struct rank *rank = &job.ranks[job.announced];
  rank->slot = job.announced++;
  rank->rank = rank_shared(rank)->rank;
  rank->link = (struct link){.on_message = route_from_rank, .context = rank};
  struct error error;
  int status = 0;
  if (message->type == MESSAGE_WATCH_RANK || message->start_rank.starter.length > 0 ||
      prctl(PR_GET_DUMPABLE) != 1) {
    descriptor_server_start();
  }
  if (message->type == MESSAGE_WATCH_RANK) {
    external_rank_watch(rank, (pid_t)message->watch_rank.pid);
  } else {
    status = rank_start(rank, &job.program, &message->start_rank, job.control_descriptor,
                        pipes_output, &error);
  }
  if (status == 0) {
    job.running++;
  } else {
    job_abort(status, error.text, MESSAGE_NONE);
  }
  if (job.announced == job.size) {
    pmix_relay_accept();
  }
}

static void add_filter(const struct message_output_filter *settings) {
  struct error error;
  if (!output_log_set_filter(settings, &error)) {
    job_abort(1, error.text, MESSAGE_NONE);
  }
}

static void on_owner_close(struct link *owner) { job_abandon(); }

static void on_owner_message(struct link *owner, const union message *message) {
  switch (message->type) {
  case MESSAGE_NODES:
    nodes = shared_frame_new(message);
    break;
  case MESSAGE_JOB:
    begin_job(&message->job);
    break;
  case MESSAGE_JOB_INFO:
    if (control.shared) {
      job_socket_listen(message);
    }
    break;
  case MESSAGE_PROGRAM:
    rank_read_program(&job.program, &message->program);
    break;
  case MESSAGE_MPI:
    mpi_world_start(&message->mpi);
    break;
  case MESSAGE_OUTPUT_FILTER:
    add_filter(&message->output_filter);
    break;
  case MESSAGE_START_RANK:
  case MESSAGE_WATCH_RANK:
    add_rank(message);
    break;
  case MESSAGE_KILL:
    job_abandon();
    break;
  default:
    route_from_owner(message);
  }
}

// We also get SIGHUP when the owner dies, since a process that the owner has forked may hold the
// owner's link open.
static void on_signal(uv_signal_t *handle, int number) {
  if (getppid() != owner_pid) {
    job_abandon();
  } else {
    job_interrupt(number, "", MESSAGE_NONE);
  }
}

static void watch_signals(void) {
  static const int numbers[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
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
  rank_signals_watch_warnings();
  writer_start((struct writer_events){on_output_error, job_on_output_progress});
  job.owner = (struct link){.on_message = on_owner_message,
                            .on_close = on_owner_close,
                            .on_written = job_on_output_progress};
  link_open(&job.owner, owner_descriptor);
  while (job.phase != DONE || (job.owner.open && job.owner.writes_pending > 0)) {
    uv_run(uv_default_loop(), UV_RUN_ONCE);
  }
  _exit(0); // a thread of the pool may be stuck in a write, and exit() would wait for it
}
