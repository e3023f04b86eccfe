// What a supervisor does ten times a second: it looks for deadlocks, late ranks and deaths.
#pragma once

#include <stdbool.h>

void tick_start(void);
// Stops or restarts the ticks, and the ranks' timeouts with them.
void tick_pause(bool is_paused);
