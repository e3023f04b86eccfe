// With checks behind, a call on a device ends once the library has queued it. The call is then *in
// flight*: a request in its group's second queue waits for the device, under the usual watchdog.
//
// An async call moves there itself. A blocking call returns, and leaves a copy there: an *orphan*.
//
// The device takes a rank's calls in order, whatever their groups. So a call that is *behind* one
// in flight is treated as if the script had not made it yet. And if a call fails, those behind it
// fail too: they may use its output, and its abort may wait for them.
//
// The engine calls these functions under its lock, unless a comment says otherwise.
#pragma once

#include "core/request.h"

// Takes a request that has just left its call in flight. Returns the request to append to its
// queue.
struct request *in_flight_begin(struct request *request);
// Takes such a request once it is done. An orphan is freed, unless it is the first that has failed.
void in_flight_end(struct request *request);

bool in_flight_is_behind(const struct request *request);
// The earliest call that must end before the request can, or else the request itself.
const struct request *in_flight_find_blocker(const struct request *request);
// Whether a request on a device, whose gate has failed, may be cancelled now. This first fails the
// calls behind it.
bool in_flight_may_cancel(struct request *request);
// Fails the calls on a device so far, from the one with this order on.
void in_flight_fail_from(uint64_t order, const struct failure *failure);
// Fails the request's gate if it is one of the calls that those two have meant.
void in_flight_pass_on_failure(struct request *request);

// Returns the orphan that has failed, or else the earliest one, or NULL. The caller must wait for
// that request, and pass it to in_flight_free. After NULL, new calls no longer fail with an orphan.
struct request *in_flight_adopt(void);
// This one needs no lock.
void in_flight_free(struct request *request);
