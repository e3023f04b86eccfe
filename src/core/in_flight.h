// With checks behind, a call on a device ends once the library has queued it. The call is then *in
// flight*: a request in its group's second queue waits for the device, under the usual watchdog.
//
// An async call moves there itself. A blocking call returns, and leaves a copy there: an *orphan*.
// The engine calls these functions under its lock.
#pragma once

#include "core/request.h"

// Takes a request that has just left its call in flight. Returns the request to append to its
// queue.
struct request *in_flight_begin(struct request *request);
// Takes an orphan that is done. It is freed, unless it is the group's first that has failed.
void in_flight_end_orphan(struct request *orphan);
// Returns the group's orphan that has failed, or else its last one, or NULL. The caller must wait
// for that request, and pass it to in_flight_free.
struct request *in_flight_adopt(struct group *group);
void in_flight_free(struct request *request);
