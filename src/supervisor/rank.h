// One rank's process, as the supervisor sees it.
#pragma once

#include "control/control.h"
#include "supervisor/link.h"
#include "supervisor/output.h"

// Holds "LINK,CONTROL,LOCAL_RANK": two descriptors and a number. It makes this binary a Lua rank.
#define RANK_VARIABLE "DISTRUN_RANK_DESCRIPTORS"

// What some ranks run. The lists end with NULL.
struct program {
  bool is_lua;
  char **arguments;
  char **variables;
};

struct rank {
  int rank; // in the world
  int slot;
  pid_t pid; // 0 unless it is running
  bool has_started;
  bool stopped_by_us;               // we have told it to end
  bool found_stopped, found_asleep; // by the latest survey
  uint64_t noticed_at;              // see lateness.h
  struct link link;
  struct output outputs[2];
  struct destination log;
  // Of one that another launcher has started; see adoption.h.
  int exit_descriptor;
  uv_poll_t exit_poll;
  struct shared_frame *first_request;
};

static inline struct rank_slot *rank_shared(const struct rank *rank) {
  return &control.shared->ranks[rank->slot];
}

// Reads a FRAME_PROGRAM, in place of what `program` held.
void rank_read_program(struct program *program, struct frame *frame);

// Starts the rank that a FRAME_RANK describes; its link's callbacks must be set. Unless `piped` or
// logged, it writes straight to our own output. Returns 0, or an exit status for the job.
int rank_start(struct rank *rank, const struct program *program, struct frame *frame,
               int control_descriptor, bool piped, struct error *error);

// Signals the rank and all that it started in its process group.
void rank_signal_group(const struct rank *rank, int number);
