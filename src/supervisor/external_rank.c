// Watching processes that are not our children.
#include "supervisor/external_rank.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "supervisor/job.h"

void external_rank_end(struct rank *rank, int wait_status) {
  if (rank->pid) {
    if (rank->exit_descriptor >= 0) {
      uv_close((uv_handle_t *)&rank->exit_poll, NULL);
      close(rank->exit_descriptor);
    }
    job_end_rank(rank, wait_status);
  }
}

// Only SIGKILL, or _exit, leaves no word.
static void note_death(struct rank *rank) {
  link_finish(&rank->link);
  int end = atomic_load(&control_stack_snapshot(rank->slot)->end);
  external_rank_end(rank, end ? end - 1 : SIGKILL);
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
  for (int i = 0; job.has_external_ranks && i < job.announced; i++) {
    struct rank *rank = &job.ranks[i];
    if (rank->pid && rank->exit_descriptor < 0 && kill(rank->pid, 0) < 0 && errno == ESRCH) {
      note_death(rank);
    }
  }
}

void external_rank_attach(struct link *visitor, struct frame *frame) {
  int index = control_find_slot(frame_number(frame));
  struct rank *rank =
      job.has_external_ranks && index >= 0 && index < job.announced ? &job.ranks[index] : NULL;
  if (rank && rank->pid && !rank->link.pipe.loop) {
    link_open(&rank->link, fcntl(link_descriptor(visitor), F_DUPFD_CLOEXEC, 0));
    struct shared_frame *shared = shared_frame_begin(FRAME_ATTACH);
    frame_add_number(&shared->frame, getpid());
    frame_add_number(&shared->frame, job.control_descriptor);
    frame_add_number(&shared->frame, index);
    link_send(&rank->link, shared);
    if (rank->first_request) {
      link_send(&rank->link, rank->first_request);
    }
  }
  link_close(visitor);
}
