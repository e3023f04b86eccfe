// Passes the job's standard input on to ranks that cannot inherit it: those of --stdin, and those
// in a debugger.
#pragma once

#include "supervisor/peer.h"
#include "supervisor/rank.h"

// Makes a pipe to a rank. Returns the rank's end, which the caller must close; or -1 with errno
// set.
int input_open_pipe(void);
// Starts to copy our standard input into the pipes of all nodes. `rank` is the one rank that has a
// pipe, or MESSAGE_NONE if all have.
void input_start_relay(long long rank);
// Takes an `input` from the hub, or an `input_credit` from a spoke.
void input_receive(struct peer *peer, const union message *message);

// Takes a debugger_entered, debugger_reads or debugger_left from a rank of this node, or from a
// spoke.
void input_serve_debugger(const union message *message);
void input_deliver_reply(const union message *debugger_reply);
