// A window is a read-only mapping of another rank's heap file. Only one thread at a time may use
// these functions.
#pragma once

#include "base/common.h"

// Every rank keeping a window on every other would cost gigabytes of page tables at 1,024 ranks.
// Collectives visit peers in a cycle, so keeping the first ones is better than keeping the latest.
#define WINDOWS_KEPT 128

// Returns the start of a rank's heap, mapped at least up to `end`, or NULL on failure. The address
// is valid until the next call for that rank, or until window_trim.
const char *window_open(int slot, uint64_t end, struct error *error);

// Unmaps the windows beyond the number that is kept between calls.
void window_trim(void);
// Unmaps the windows on ranks that have ended, since a window would keep that memory alive.
void window_close_ended(void);
// Unmaps every window, for a process that moves to another world.
void window_close_all(void);
