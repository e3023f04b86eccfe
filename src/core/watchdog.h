// The watchdog, which checks the calls that have been waiting for a while.
#pragma once

#include "core/request.h"

// Fails the request's gate if a member that it waits for will never arrive, or if the request's
// timeout has run out. Returns the time at which the request must be checked again.
uint64_t watchdog_check_request(struct request *request, uint64_t now);
