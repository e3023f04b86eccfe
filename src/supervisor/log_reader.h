// Reads the call logs of this node's ranks, and answers the checker's questions about them.
#pragma once

#include "control/call_log.h"
#include "supervisor/rank.h"

// The entries of a stream_progress message.
struct member_progress {
  uint32_t member;
  uint32_t refusals;
  uint64_t count; // of the calls that the member has made in the stream
  // Only for a Lua rank: its latest unchecked call that has succeeded, the latest such call that
  // was blocking, and its call that has failed.
  uint64_t finished, returned, failed;
};

// The entries of a calls message.
struct member_call {
  int rank;
  unsigned flags;
  struct call call;
  char location[256];
};

enum call_wait {
  WAIT_NONE,
  WAIT_FAILED,    // the wait has raised an error
  WAIT_COMMITTED, // the rank depends on the call, but may still be computing
  WAIT_BLOCKED,   // a thread is blocked in the call
  WAIT_PROVEN,    // and the rank can make no other call until this one has finished
};

// The state in a current_call message: the call that a rank waits for, or else its last call.
struct current_call {
  int64_t key;
  uint64_t number;
  uint64_t waited;           // in nanoseconds
  uint8_t wait;              // enum call_wait
  uint8_t is_logged;         // the log has all calls of the rank
  uint8_t is_closed;         // the rank makes calls that the log lacks
  uint8_t receives_from_any; // so we cannot tell which of the sends to it it has received
  struct member_call made;
};

// Gives each rank a call log, if the control memory has room. It must precede the ranks' start.
bool log_reader_start(void);
// Takes a log_opened, log_closed, log_location, log_stream or threads message of a rank.
void log_reader_take(struct rank *rank, const union message *message);
// Takes all records that the rank has written so far.
void log_reader_read(const struct rank *rank);
// Reads the rest of the log of a rank that has ended.
void log_reader_finish(const struct rank *rank);
// Takes a poll_logs, query_digest, query_calls or checks_done message.
void log_reader_answer(const union message *message);
