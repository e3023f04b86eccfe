// Handing a library call to a worker thread and back costs more than a small transfer does. So a
// script that only waits for the call makes it on its own thread. If the call lasts, a monitor
// thread takes over the script's watch on deadlines and peers.
#pragma once

#include "backend/blocking_call.h"
#include "base/clock.h"
#include "core/request.h"

// A call with a shorter timeout needs a more punctual watch than the monitor's.
#define INLINE_CALL_LEAST_TIMEOUT CLOCK_SECOND

// Looks once at a request whose library call is slow. Returns when to look again.
typedef uint64_t inline_call_watch(struct request *request);

// Makes the call that the request's backend has offered. `watch` may finish the request meanwhile.
void inline_call_run(struct request *request, struct blocking_call *call, inline_call_watch *watch);
