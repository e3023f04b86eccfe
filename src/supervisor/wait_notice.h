// When a rank has waited, or has been stopped, for long enough that the user should hear of it.
#pragma once

#include "supervisor/rank.h"

// Whether a notice is due now. One wait gets its first after `patience`, and later ones each time
// that it has doubled.
bool wait_notice_is_due(struct rank *ranks, uint64_t patience);
