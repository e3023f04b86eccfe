// Slurm sends its warning before a time limit to a step's tasks, or to all their descendants, as
// the site has configured it. It may also signal both the batch script and the step that distrun
// has started. A rank must still get the warning only once.
#include "supervisor/rank_signals.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/descendants.h"
#include "base/process.h"
#include "supervisor/job.h"
#include "supervisor/python_process.h"

// Under Slurm, a warning is passed on only after this long, in case Slurm sends it to us too.
#define WARNING_DELAY_MS 200
// Warnings that come closer together than this are the same one.
#define SAME_WARNING CLOCK_SECOND

static struct warning {
  uv_timer_t timer; // Must be the first member: its callback casts it to the warning.
  int number;
  _Atomic uint64_t received_at; // by this process itself
  _Atomic pid_t sender;
} warnings[] = {{.number = SIGUSR1}, {.number = SIGUSR2}}, termination = {.number = SIGTERM};
// The handler with which libuv takes SIGTERM.
static void (*on_termination)(int number);

// A supervisor is never a task. So if Slurm has signalled it, Slurm has signalled the ranks too.
static bool was_sent_by_slurm(const struct warning *warning, uint64_t within) {
  char sender[32] = "";
  if (clock_now() - atomic_load(&warning->received_at) < within) {
    process_read_file(atomic_load(&warning->sender), "comm", sender, sizeof sender);
  }
  return strcmp(sender, "slurmstepd\n") == 0;
}

void rank_signals_send_to_group(const struct rank *rank, int number) {
  if (!rank->pid) {
    return;
  }
  // A rank that has moved to another group is not reached through its old one.
  bool is_reached = kill(-rank->pid, number) == 0 && getpgid(rank->pid) == rank->pid;
  if (!is_reached && !rank->is_reaped) {
    kill(rank->pid, number);
  }
}

// A checkpoint often needs the DataLoader's workers, which would die of the signal. Ctrl-C goes to
// all of them, as it does in a shell.
void rank_signals_stop(struct rank *rank, int number) {
  if (!rank->pid || job.program.is_lua || number == SIGKILL) {
    rank_signals_send_to_group(rank, number);
    return;
  }
  python_receive_now(rank);
  pid_t python = python_main_pid(rank);
  descendants_list_group(rank->pid, python, &rank->signalled);
  if (number == SIGTERM && was_sent_by_slurm(&termination, CLOCK_NEVER)) {
    return; // A second signal would run the program's handler again, in mid-checkpoint.
  }
  if (!python || number == SIGINT) {
    rank_signals_send_to_group(rank, number);
    return;
  }
  const pid_t *signalled = (const pid_t *)rank->signalled.data;
  for (size_t i = 0; i < rank->signalled.length / sizeof *signalled; i++) {
    kill(signalled[i], number);
  }
}

bool rank_signals_awaits_any(const struct rank *rank) {
  const pid_t *signalled = (const pid_t *)rank->signalled.data;
  for (size_t i = 0; i < rank->signalled.length / sizeof *signalled; i++) {
    if (descendants_is_alive(signalled[i])) {
      return true;
    }
  }
  return false;
}

// Only Ctrl-C goes to the whole process group. A rank's children would die of a warning signal that
// is meant for the rank.
void rank_signals_pass(const struct rank *rank, int number) {
  if (number == SIGINT && !job.has_external_ranks) {
    rank_signals_send_to_group(rank, number);
  } else if (rank->pid && !rank->is_reaped) {
    kill(rank->pid, number);
  }
}

static void note_warning(int number, siginfo_t *info, void *context) {
  struct warning *warning = number == SIGTERM ? &termination : &warnings[number == SIGUSR2];
  atomic_store(&warning->sender, info->si_pid);
  atomic_store(&warning->received_at, clock_now());
  if (number == SIGTERM) {
    on_termination(number);
  }
}

void rank_signals_watch_warnings(void) {
  struct sigaction action = {.sa_sigaction = note_warning, .sa_flags = SA_SIGINFO | SA_RESTART};
  for (size_t i = 0; i < LENGTH(warnings); i++) {
    uv_timer_init(uv_default_loop(), &warnings[i].timer);
    sigaction(warnings[i].number, &action, NULL);
  }
  struct sigaction of_libuv;
  sigaction(SIGTERM, NULL, &of_libuv);
  on_termination = of_libuv.sa_handler;
  action.sa_mask = of_libuv.sa_mask;
  sigaction(SIGTERM, &action, NULL);
}

static void pass_unless_sent_by_slurm(uv_timer_t *timer) {
  const struct warning *warning = (const struct warning *)timer;
  bool has_come = was_sent_by_slurm(warning, SAME_WARNING);
  for (int i = 0; i < job.announced; i++) {
    bool *is_due = &job.ranks[i].warnings[warning - warnings].is_due;
    if (*is_due && !has_come) {
      rank_signals_pass(&job.ranks[i], warning->number);
    }
    *is_due = false;
  }
}

void rank_signals_pass_once(struct rank *rank, int number) {
  int index = number == SIGUSR2;
  if (number != warnings[index].number || !getenv("SLURM_JOB_ID")) {
    rank_signals_pass(rank, number);
  } else if (clock_now() - rank->warnings[index].asked_at >= SAME_WARNING) {
    rank->warnings[index].asked_at = clock_now();
    rank->warnings[index].is_due = true;
    uv_timer_start(&warnings[index].timer, pass_unless_sent_by_slurm, WARNING_DELAY_MS, 0);
  }
}
