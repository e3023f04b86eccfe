// Finding a rank that keeps holding the job up. Each poll is a sample of the job's time, so the
// share of samples in which all wait for one rank is the share of time that this rank costs. That
// needs no comparison of clocks between nodes.
#include "supervisor/checker_state.h"
#include "supervisor/job.h"

// A window has at least this many samples, which is about 8 s.
#define LEAST_SAMPLES 80
// A window grows up to this many until it has seen enough calls to tell a habit from one long wait.
#define MOST_SAMPLES 6000
#define LEAST_CALLS 4
#define LEAST_PERCENT 20

struct lateness {
  int samples, calls;
  uint64_t call_id;
  bool is_announced;
};

static struct lateness *lateness; // by world rank, in the current window
static int samples, late_samples, late_calls;
static int straggler = -1;
static int percent;

static void end_window(void) {
  straggler = -1;
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    struct lateness *own = &lateness[rank];
    bool is_mostly_last = 3 * own->samples >= 2 * late_samples && own->calls >= LEAST_CALLS;
    if (is_mostly_last && 100 * own->samples >= LEAST_PERCENT * samples) {
      straggler = rank;
      percent = 100 * own->samples / samples;
    }
    *own = (struct lateness){.is_announced = own->is_announced};
  }
  samples = late_samples = late_calls = 0;
  if (straggler >= 0 && !lateness[straggler].is_announced && job.notice_after) {
    lateness[straggler].is_announced = true;
    job_report(MESSAGE(straggler, .rank = straggler, .percent = percent));
  }
}

void straggler_sample(int late, uint64_t call_id) {
  if (!lateness && late < 0) { // The first window starts with the first wait, after the start-up.
    return;
  }
  if (!lateness) {
    lateness = memory_zeroed((size_t)control.shared->world_size, sizeof *lateness);
  }
  samples++;
  if (late >= 0) {
    struct lateness *own = &lateness[late];
    bool is_new_call = own->call_id != call_id;
    own->call_id = call_id;
    own->samples++;
    own->calls += is_new_call;
    late_samples++;
    late_calls += is_new_call;
  }
  bool is_undecided = late_calls < LEAST_CALLS && 100 * late_samples >= LEAST_PERCENT * samples;
  if (samples >= (is_undecided ? MOST_SAMPLES : LEAST_SAMPLES)) {
    end_window();
  }
}

int straggler_percent(int rank) { return rank == straggler ? percent : MESSAGE_NONE; }
