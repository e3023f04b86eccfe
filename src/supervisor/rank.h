// One rank's process, as the supervisor sees it.
#pragma once

#include "control/control.h"
#include "supervisor/link.h"
#include "supervisor/output.h"

// This variable makes the binary a Lua rank. It holds "LINK,CONTROL,SLOT": the descriptors of the
// link and of the control memory, and the rank's slot there.
#define RANK_VARIABLE "DISTRUN_RANK_DESCRIPTORS"

// What the ranks run. The lists end with NULL.
struct program {
  bool is_lua;
  char **arguments;
  char **variables;
};

struct cpu_sample {
  pid_t pid;
  uint64_t time, used; // in nanoseconds
};

struct rank {
  int rank; // in the world
  int slot;
  pid_t pid; // 0 unless it is running
  bool has_started;
  bool stopped_by_us; // we have told it to end
  bool outlasted_grace;
  // A wrapper has ended on our signal, and the rank ends once all `signalled` processes have.
  bool is_reaped;
  int wait_status;
  struct buffer signalled;          // pid_t
  bool found_stopped, found_asleep; // by the latest status query
  uint64_t started_at;
  struct cpu_sample cpu_samples[2]; // the older one first; see supervisor/rank_activity.h
  int error_file;                   // see supervisor/python_setup.h
  struct link link;
  struct output outputs[2];
  const char *error_path; // of the error file, if that is not in memory
  struct {
    uint64_t asked_at;
    bool is_due;
  } warnings[2];          // SIGUSR1 and SIGUSR2; see supervisor/rank_signals.h
  struct pmi_client *pmi; // or NULL
  bool is_in_mpi;         // it has called MPI_Init, and not MPI_Finalize
  struct buffer native_stack;
  uint32_t native_request_id; // of the status query that has taken that
  int deposit;                // a descriptor, or 0; see supervisor/descriptor_server.h
  int starter;                // a connection, or 0; see supervisor/rank_starter.h
  uv_poll_t exit_poll;        // on that, or on `exit_descriptor`
  // Only for an external rank; see supervisor/external_rank.h.
  int exit_descriptor;
  struct shared_frame *first_request;
};

static inline struct rank_slot *rank_shared(const struct rank *rank) {
  return &control.shared->ranks[rank->slot];
}

// Replaces what `program` held.
void rank_read_program(struct program *program, const struct message_program *message);

// Starts a rank, whose link must have its callbacks set. Unless the rank's output is `piped`,
// logged or hidden, it writes straight to our own. Returns 0, or an exit status for the job.
int rank_start(struct rank *rank, const struct program *program,
               const struct message_start_rank *settings, int control_descriptor, bool piped,
               struct error *error);
