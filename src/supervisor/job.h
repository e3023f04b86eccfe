// The life of a job on this node, from running to done. The hub decides when it ends.
#pragma once

#include "supervisor/peer.h"
#include "supervisor/rank.h"

enum phase {
  RUNNING,
  AWAITING_PEER_FAILURES,
  QUERYING_STATUS,
  STOPPING,
  KILLING,
  AWAITING_SPOKES,
  FLUSHING,
  CLOSING,
  DONE
};

extern struct job {
  enum phase phase;
  struct link owner; // a spoke's is the agent that has started it
  int control_descriptor;
  struct program program;
  struct rank *ranks; // of this node
  int size, announced;
  int running; // on the hub, those of all nodes
  uint64_t grace_ms;
  uint64_t notice_after; // 0 for never
  bool keep_going;
  bool is_singleton;       // one script that may run a job of its own
  bool has_external_ranks; // its ranks are another launcher's, so whoever has started us must end
                           // them
} job;

void job_prepare(void);
// Sends the owner of the whole job a frame, and releases it.
void job_report(struct shared_frame *shared);

void job_end_rank(struct rank *rank, int wait_status);
// Starts the end of the job, unless it keeps going.
void job_note_failure(void);
void job_finish_if_empty(void);
// To be called after children have been reaped, and after a tie has closed.
void job_go_on(void);
void job_on_output_progress(void);

void job_signal_ranks(int number);
// Ends the job for a signal, or for the owner's `reason`.
void job_interrupt(int number, const char *reason);
// Ends it for a problem of its own, which a node other than -1 may have had.
void job_abort(int status, const char *text, int from_node);
// A spoke's side of that: it signals its ranks, and kills them after the grace period.
void job_stop_ranks(int number);
void job_kill(void);
// The same, when output is no longer worth waiting for.
void job_abandon(void);
void job_ask_notice(void);
