// Read-only mappings of other ranks' heap files. Used by one thread at a time.
#pragma once

#include "base/common.h"

// The start of a rank's heap, mapped at least up to `end`. It is valid until the next call for that
// rank, or window_trim. NULL on failure.
const char *window_open(int slot, uint64_t end, struct error *error);

// Unmaps the windows beyond the number that is kept between calls.
void window_trim(void);
// Unmaps those of ranks that have ended, whose memory they would keep alive.
void window_close_ended(void);
// For a process that moves to another world.
void window_close_all(void);
