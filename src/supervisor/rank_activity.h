// Signs of life of this node's ranks: their calls, their output, and the CPU and memory that they
// use.
#pragma once

#include "supervisor/rank.h"

// Samples the ranks' CPU time, about once a second.
void activity_tick(void);
// For how many nanoseconds no rank of this node has made a call or written output.
uint64_t activity_idle_for(void);

// Each gives MESSAGE_NONE, or an empty field, if it is not known.
long long activity_cpu_percent(const struct rank *rank);
long long activity_resident_bytes(const struct rank *rank);
long long activity_silent_ms(const struct rank *rank);
struct field activity_last_line(const struct rank *rank);
// Counts a request to the launcher, or the making of a group, as a call.
void activity_note(void);
