// The Python processes of this node's ranks. A rank may have several: behind a wrapper, one after
// another, and as helpers such as a DataLoader's workers. Its main process is the one that logs its
// calls, or else the oldest that still runs.
#pragma once

#include "supervisor/rank.h"

// Starts to accept Python processes. Returns the name of the socket, or NULL.
const char *python_listen(void);
// Takes all that the rank's processes have sent so far.
void python_receive_now(const struct rank *rank);
void python_send_to_logger(const struct rank *rank, const union message *message);
// Sends to the process of the rank that is in a debugger.
void python_send_to_debugger(const struct rank *rank, const union message *message);

// Whether any process of the rank has ever loaded our module.
bool python_has_started(const struct rank *rank);
// Returns 0 if none runs.
pid_t python_main_pid(const struct rank *rank);
// Why the rank's calls are not logged, or NULL.
const char *python_limitation(const struct rank *rank);
void python_set_limitation(const struct rank *rank, const char *reason);

// Asks the rank's processes for their stacks, or goes on asking. It returns true once all have
// answered. A final query may wake a process that sleeps in C.
bool python_collect_stacks(const struct rank *rank, uint32_t request_id, bool is_final);
// Appends the stacks that have come for that request, the main process's first.
void python_append_stacks(const struct rank *rank, uint32_t request_id, struct buffer *text);
// Call it when the rank has ended. It appends the stack at which the main process has crashed.
void python_finish(const struct rank *rank, struct buffer *crash);
