// Publishes how this process ends, from an exit handler and from signal handlers.
#include "bind/exit_status.h"

#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control/control.h"

// The rank's own process. A forked child inherits the handlers, but has no control memory.
static pid_t rank_pid;

void exit_status_publish(int wait_status) {
  atomic_store(&control_stack_snapshot(control.slot)->wait_status_plus_one, wait_status + 1);
}

static void on_process_exit(int status, void *unused) {
  if (getpid() == rank_pid) {
    exit_status_publish(W_EXITCODE(status & 0xff, 0));
  }
}

static void on_ending_signal(int number, siginfo_t *details, void *context) {
  if (getpid() == rank_pid) {
    // A queued signal says that the job is over. It carries the job's status, which the launcher
    // should get from this rank.
    if (details->si_code == SI_QUEUE) {
      _exit(details->si_value.sival_int);
    }
    exit_status_publish(W_EXITCODE(0, number));
  }
  (void)raise(number); // SA_RESETHAND has restored the default action, which ends the process
}

void exit_status_record(void) {
  static const int numbers[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT};
  if (rank_pid) {
    return;
  }
  rank_pid = getpid();
  on_exit(on_process_exit, NULL);
  for (size_t i = 0; i < LENGTH(numbers); i++) {
    struct sigaction action;
    if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler == SIG_DFL) {
      action = (struct sigaction){.sa_sigaction = on_ending_signal,
                                  .sa_flags = (int)(SA_RESETHAND | SA_SIGINFO)};
      sigaction(numbers[i], &action, NULL);
    }
  }
}
