// Which of a rank's processes a signal goes to, and when.
#pragma once

#include "supervisor/rank.h"

// Signals the rank and all that it started in its process group.
void rank_signals_send_to_group(const struct rank *rank, int number);
// Tells a rank to end. The helpers of its main Python process are left to that process.
void rank_signals_stop(struct rank *rank, int number);
// Whether a process that rank_signals_stop has signalled still runs.
bool rank_signals_awaits_any(const struct rank *rank);
// Sends a signal after which the job goes on.
void rank_signals_pass(const struct rank *rank, int number);

// Starts to take SIGUSR1 and SIGUSR2, which others pass on for us. libuv must be taking SIGTERM.
void rank_signals_watch_warnings(void);
// The same as rank_signals_pass, unless Slurm has signalled the rank too.
void rank_signals_pass_once(struct rank *rank, int number);
