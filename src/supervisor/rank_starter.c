// The supervisor signals such a rank itself. The starter reports the rank's end, and the signals
// that its launcher sends it.
#include "supervisor/rank_starter.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/local_socket.h"
#include "base/starter.h"
#include "supervisor/job.h"
#include "supervisor/rank_signals.h"

// A starter answers at once, unless it is stopped.
#define ANSWER_TIMEOUT_S 30

bool rank_starter_connect(struct rank *rank, const char *socket_name) {
  int connection = local_socket_connect(socket_name);
  rank->starter = connection < 0 ? 0 : connection;
  struct timeval timeout = {.tv_sec = ANSWER_TIMEOUT_S};
  return connection >= 0 &&
         setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0;
}

int rank_starter_lend(const struct rank *rank, int descriptor) {
  return rank->starter ? starter_lend(rank->starter, descriptor) : descriptor;
}

void rank_starter_share(const struct rank *rank, int descriptor, char *path, size_t capacity) {
  pid_t parent = rank->starter ? local_socket_peer(rank->starter) : getpid();
  text_format(path, capacity, "/proc/%d/fd/%d", parent, rank_starter_lend(rank, descriptor));
}

static void on_event(uv_poll_t *poll, int status, int events) {
  struct rank *rank = poll->data;
  struct starter_event event;
  if (!local_socket_receive(rank->starter, &event, sizeof event, NULL)) {
    if (errno == EAGAIN) {
      return;
    }
    uv_poll_stop(poll); // The starter has been killed, and its rank has died with it.
    rank_signals_send_to_group(rank, SIGKILL);
    event = (struct starter_event){.wait_status = SIGKILL};
  }
  if (event.signal == SIGUSR1 || event.signal == SIGUSR2) {
    rank_signals_pass_once(rank, event.signal);
  } else if (event.signal) {
    job_interrupt(event.signal, "", MESSAGE_NONE);
  } else if (rank->pid && !rank->is_reaped) {
    job_take_wait_status(rank, event.wait_status);
    job_advance();
  }
}

pid_t rank_starter_start(struct rank *rank, const struct process_options *options) {
  if (!rank->starter) {
    return process_start(options);
  }
  pid_t pid = starter_start(rank->starter, options);
  if (pid > 0) {
    uv_poll_init(uv_default_loop(), &rank->exit_poll, rank->starter);
    rank->exit_poll.data = rank;
    uv_poll_start(&rank->exit_poll, UV_READABLE, on_event);
  }
  return pid;
}

bool rank_starter_awaits_any(void) {
  for (int i = 0; i < job.announced; i++) {
    if (job.ranks[i].starter && job.ranks[i].pid) {
      return true;
    }
  }
  return false;
}

void rank_starter_finish_all(uint64_t milliseconds) {
  for (int i = 0; i < job.announced; i++) {
    if (job.ranks[i].starter && job.ranks[i].has_started) {
      uv_poll_stop(&job.ranks[i].exit_poll);
      shutdown(job.ranks[i].starter, SHUT_WR);
    }
  }
  uint64_t deadline = clock_now() + milliseconds * CLOCK_MILLISECOND;
  for (int i = 0; i < job.announced; i++) {
    struct pollfd closed = {job.ranks[i].starter, POLLRDHUP, 0};
    while (job.ranks[i].starter && job.ranks[i].has_started && clock_now() < deadline &&
           poll(&closed, 1, 10) <= 0) {
    }
  }
}
