// Watching processes that are not our children.
#include "supervisor/external_rank.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "supervisor/job.h"

#ifndef SYS_pidfd_open // The headers of glibc 2.28 are older than this call.
#define SYS_pidfd_open 434
#endif

void external_rank_end(struct rank *rank, int wait_status) {
  if (rank->pid) {
    if (rank->exit_descriptor >= 0) {
      uv_close((uv_handle_t *)&rank->exit_poll, NULL);
      close(rank->exit_descriptor);
    }
    job_end_rank(rank, wait_status);
  }
}

// A rank that has left no status in the control memory was killed by SIGKILL, or has called _exit.
static void note_death(struct rank *rank) {
  link_finish(&rank->link);
  int recorded = atomic_load(&control_stack_snapshot(rank->slot)->wait_status_plus_one);
  external_rank_end(rank, recorded ? recorded - 1 : SIGKILL);
  job_finish_if_empty();
}

static void on_exit_poll(uv_poll_t *poll, int status, int events) { note_death(poll->data); }

void external_rank_watch(struct rank *rank, pid_t pid) {
  rank->pid = pid;
  rank->has_started = true;
  rank->exit_descriptor = (int)syscall(SYS_pidfd_open, pid, 0);
  if (rank->exit_descriptor >= 0) {
    uv_poll_init(uv_default_loop(), &rank->exit_poll, rank->exit_descriptor);
    rank->exit_poll.data = rank;
    uv_poll_start(&rank->exit_poll, UV_READABLE, on_exit_poll);
  }
}

void external_rank_tick(void) {
  if (!job.has_external_ranks) {
    return;
  }
  for (int i = 0; i < job.announced; i++) {
    struct rank *rank = &job.ranks[i];
    if (rank->pid && rank->exit_descriptor < 0 && kill(rank->pid, 0) < 0 && errno == ESRCH) {
      note_death(rank);
    }
  }
}

static bool has_attached(const struct rank *rank) { return rank->link.pipe.loop != NULL; }

void external_rank_keep_request(struct rank *rank, struct shared_frame *request) {
  if (!has_attached(rank) && !rank->first_request) {
    rank->first_request = request;
    request->references++;
  }
}

static void attach(struct rank *rank, const struct link *client) {
  link_open(&rank->link, fcntl(link_descriptor(client), F_DUPFD_CLOEXEC, 0));
  link_send(&rank->link,
            MESSAGE(attached, .supervisor_pid = getpid(),
                    .control_descriptor = job.control_descriptor, .slot = rank->slot,
                    .descriptor_socket = field_of_text(control.shared->descriptor_socket)));
  if (rank->first_request) {
    link_send_shared(&rank->link, rank->first_request);
    shared_frame_release(rank->first_request);
  }
}

void external_rank_attach(struct link *client, long long world_rank) {
  int slot = control_find_slot(world_rank);
  if (job.has_external_ranks && slot >= 0 && slot < job.announced && job.ranks[slot].pid &&
      !has_attached(&job.ranks[slot])) {
    attach(&job.ranks[slot], client);
  }
  link_close(client);
}
