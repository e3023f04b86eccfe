// The checks on a call that has been waiting for a while.
#pragma once

#include "core/request.h"

// Fails the request's gate if a member that it waits for will never come, or if the request's time
// is up. Returns its deadline.
uint64_t watchdog_check_request(struct request *request, uint64_t now);
