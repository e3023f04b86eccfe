// When a rank has waited, or has been stopped, for long enough that the user should hear of it.
#pragma once

#include "supervisor/rank.h"

// Whether a notice is due now. A wait gets its first notice after `interval`, and another each
// time that its length has doubled.
bool wait_notice_is_due(const struct rank *ranks, uint64_t interval);
