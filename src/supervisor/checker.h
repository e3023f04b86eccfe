// The checker runs in the hub. It polls the log reader of every node about ten times a second, and
// ends the job when the logs prove a failure, or when a limit that the user has set has passed.
// checker_compare.c finds mismatches, and checker_waits.c all that follows from who waits for whom.
// checker_flush.c answers those who wait for the comparison.
#pragma once

#include "supervisor/peer.h"

struct checker_limits {
  uint64_t timeout, stall_timeout; // in nanoseconds; 0 for none
};

// Only the hub calls this, and only for a job that has call logs or a stall timeout.
void checker_start(struct checker_limits limits);
bool checker_is_on(void);
// Sends a log reader's message to the checker, which may be in this same process.
void checker_send(const union message *message);
// Takes a log reader's message, or a rank's await_checks. `peer` is NULL for the hub's own reader.
void checker_receive(const struct peer *peer, const union message *message);
// Calls `done` once every call that has been logged so far has been compared. With `is_complete`, a
// call that has succeeded on one Lua rank, and that another member has not made, is a failure.
void checker_flush(void (*done)(void), bool is_complete);

// Takes an exception message on its way to the owner.
void checker_note_exception(const struct message_exception *exception);
// Whether an exception is ending the rank that says only that it has lost a peer.
bool checker_has_lost_peer(int rank);
// Adds what the logs say of the rank's wait. The status may then point into `awaited`.
void checker_complete_status(struct message_rank_status *status, struct buffer *awaited);
// When the longest wait for a late rank began; 0 if there is none.
uint64_t checker_waiting_since(void);
