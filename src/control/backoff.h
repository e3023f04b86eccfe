// How a wait spends its time before it sleeps: it spins briefly, and then it yields.
#pragma once

#include <sched.h>

#include "base/clock.h"
#include "control/gate.h"

#define BACKOFF_SPIN (20 * CLOCK_MICROSECOND)
// A wait yields for this long. Waking a sleeper costs tens of microseconds, which no longer matters
// after a wait of this length.
#define BACKOFF_YIELD CLOCK_MILLISECOND
// A yield that takes this long went to a process that keeps its whole time slice. The kernel runs a
// woken sleeper ahead of such a process, so for the next BACKOFF_NO_YIELDS the thread sleeps
// without yielding first.
#define BACKOFF_SLOW_YIELD (2 * CLOCK_MILLISECOND)
#define BACKOFF_NO_YIELDS (100 * CLOCK_MILLISECOND)

// The state of one wait. It is all zeros at the start of the wait, and again after each progress.
struct backoff {
  unsigned polls;
  uint64_t since; // when the wait first read the clock, or 0
};

// The total time that the script's thread has waited for other ranks. It leaves out the waits that
// ended before they read the clock.
extern uint64_t backoff_waited;

// Ends a wait of the script's thread.
static inline void backoff_end(struct backoff *backoff) {
  if (backoff->since) {
    backoff_waited += clock_now() - backoff->since;
  }
  *backoff = (struct backoff){0};
}

static inline void backoff_relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

// Spins or yields for a moment. Returns false when the caller should sleep instead.
//
// `no_yields_until` belongs to the calling thread, and records until when a slow yield has ruled
// out yielding; CLOCK_NEVER forbids yielding for good. If the wait is for one gate alone, pass that
// `gate`: the spin then watches only the awaited line, and so sees it change sooner.
static inline bool backoff_pause(struct backoff *backoff, const struct gate *gate,
                                 uint64_t *no_yields_until) {
  if (gate && gate_awaits_cpu_library(gate)) { // The library's threads need the cores more.
    return false;
  }
  bool spins = !control.shared->crowded;
  while (spins && ++backoff->polls % 64 != 0) {
    backoff_relax();
    if (!gate || !gate->waiting || gate->is_multi_node || gate->arrived == gate->size ||
        gate_area_reached(gate->area, gate->arrived, gate->sync_seq)) {
      return true;
    }
  }
  uint64_t now = clock_now();
  if (!backoff->since) {
    backoff->since = now;
  }
  if (spins && now - backoff->since < BACKOFF_SPIN) {
    return true;
  }
  // Among hundreds of ranks on a core, a yield is long although nobody keeps its time slice.
  uint64_t round = control.shared->crowded_round;
  if (now - backoff->since >= BACKOFF_YIELD + round || now < *no_yields_until) {
    return false;
  }
  sched_yield();
  if (clock_now() - now > BACKOFF_SLOW_YIELD + round) {
    *no_yields_until = now + BACKOFF_NO_YIELDS;
  }
  return true;
}
