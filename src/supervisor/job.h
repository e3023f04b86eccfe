// The life of a job on this node, from running to done. The hub decides when the job ends.
#pragma once

#include "supervisor/peer.h"
#include "supervisor/rank.h"

// A job passes through these in order, and may skip some.
enum phase {
  RUNNING,
  AWAITING_PEER_FAILURES, // a rank has failed, and the others get a moment to notice that
  CHECKING_CALLS,         // the last logged calls are being compared
  QUERYING_STATUS,        // the ranks are asked where they are, for the report
  STOPPING,               // the ranks have been signalled, and have the grace period to end
  KILLING,                // all descendants are being killed
  AWAITING_SPOKES,        // the hub waits until the other nodes are done
  FLUSHING,               // the last output is being written
  CLOSING,                // a spoke waits for the hub to close their link
  DONE,
};

extern struct job {
  enum phase phase;
  struct link owner; // in a spoke, this leads to the agent that has started it
  int control_descriptor;
  bool takes_native_stacks;
  struct program program;
  struct rank *ranks; // those of this node
  int size;           // how many ranks this node has
  int announced;      // how many of them the owner has described so far
  int running;        // the hub counts the ranks of all nodes
  uint64_t grace_ms;
  uint64_t notice_after; // 0 for never
  bool keep_going;
  bool has_checks_behind;
  bool is_singleton;       // the one rank is a script that may run a job of its own
  bool has_external_ranks; // another launcher has started them, and our owner ends them
} job;

void job_prepare(void);
// Sends a message to the owner of the whole job. A spoke sends it through the hub.
void job_report(const union message *message);

// Takes a status from waitpid for a rank's first process.
void job_take_wait_status(struct rank *rank, int wait_status);
void job_end_rank(struct rank *rank, int wait_status);
// Takes the end of a rank on any node. A failure starts to end the job, unless it has --keep-going.
void job_note_exit(int rank, bool has_failed);
// The same for a failure that is not the end of one rank.
void job_note_failure(void);
// Starts to end the job, even if it has --keep-going.
void job_fail(void);
void job_finish_if_empty(void);
// Moves to the next phase if this one is over. Call it when a child has been reaped, and when the
// link to a peer has closed.
void job_advance(void);
void job_on_output_progress(void);

void job_signal_ranks(int number);
// Ends the job because of a signal, or for the owner's `reason`, which may be empty. `node` has got
// the signal, and is MESSAGE_NONE if that is this one.
void job_interrupt(int number, const char *reason, int node);
// Also applies to a grace period that is running.
void job_set_grace(uint64_t milliseconds);
// Ends the job because of an error of a supervisor. `node` is MESSAGE_NONE if that is this one.
void job_abort(int status, const char *text, int node);
// Signals this node's ranks, and kills them after the grace period. The hub tells the spokes to do
// the same.
void job_stop_ranks(int number);
void job_kill(void);
// The same, at the end of the grace period.
void job_kill_after_grace(void);
// Like job_kill, but does not wait long for the reader of the output.
void job_abandon(void);
// Has the owner print a notice about ranks that have waited for long.
void job_request_notice(void);
