// How a wait spends its time before it sleeps: spin briefly, then yield.
#pragma once

#include <sched.h>

#include "base/clock.h"
#include "control/gate.h"

#define BACKOFF_SPIN (20 * CLOCK_MICROSECOND)
// Waking a sleeper costs tens of microseconds, which stops mattering after about this long.
#define BACKOFF_YIELD CLOCK_MILLISECOND
// A yield this slow went to a process that keeps its whole time slice. A sleeper is woken ahead of
// such a process, so for a while we sleep at once.
#define BACKOFF_SLOW_YIELD (2 * CLOCK_MILLISECOND)
#define BACKOFF_NO_YIELDS (100 * CLOCK_MILLISECOND)

// All zeros at the start of a wait, and after each progress.
struct backoff {
  unsigned polls;
  uint64_t since;
};

// How long the script's thread has waited for other ranks, less the waits too short to read a
// clock.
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

// Lets a moment pass. False when it is time to sleep. `no_yields_until` is the thread's memory of
// slow yields; CLOCK_NEVER forbids yielding. If the wait is for one `gate` alone, the spin watches
// just the line that is awaited, and so sees it sooner.
static inline bool backoff_pause(struct backoff *backoff, const struct gate *gate,
                                 uint64_t *no_yields_until) {
  bool spins = !control.shared->crowded;
  while (spins && ++backoff->polls % 64 != 0) {
    backoff_relax();
    if (!gate || !gate->waiting || gate_area_reached(gate->area, gate->arrived, gate->sync_seq)) {
      return true;
    }
  }
  uint64_t now = clock_now();
  backoff->since = backoff->since ? backoff->since : now;
  if (spins && now - backoff->since < BACKOFF_SPIN) {
    return true;
  }
  if (now - backoff->since >= BACKOFF_YIELD || now < *no_yields_until) {
    return false;
  }
  sched_yield();
  if (clock_now() - now > BACKOFF_SLOW_YIELD) {
    *no_yields_until = now + BACKOFF_NO_YIELDS;
  }
  return true;
}
