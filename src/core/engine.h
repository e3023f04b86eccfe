// Runs requests, and holds the one loop in which a rank waits. Only the script's thread calls these
// functions.
#pragma once

#include "core/request.h"

// Starts the background thread, unless it is running already. That thread advances requests while
// the script computes.
bool engine_start_background(struct error *error);

// Whether no request is queued.
bool engine_is_idle(void);

// Adds a request to the end of its call queue. With `background`, wakes the background thread for
// it. Otherwise the caller must wait for the request next.
void engine_submit(struct request *request, bool background);

struct engine_waiter {
  // Is called before each sleep. It returns NULL to go on waiting, or a reason to cancel the
  // request as interrupted.
  const char *(*before_sleep)(void *context);
  // Whether the script's thread may be inside a library until its call ends. If so, this has also
  // recorded where the script is. See core/inline_call.h.
  bool (*prepare_to_block)(void *context);
};

// Waits until the request is done, and advances all other work meanwhile. The request need not have
// been submitted.
void engine_wait(struct request *request, const struct engine_waiter *waiter, void *context);

// Advances all work until `find_pending` gives NULL, the waiter gives a reason, or the deadline has
// come. It cancels nothing. `find_pending` gives any one of the submitted requests that are waited
// for.
void engine_wait_for_any(struct request *(*find_pending)(void *context),
                         const struct engine_waiter *waiter, void *context, uint64_t deadline);

// request_withdraw for a request that has been submitted. The caller must wait for it next.
void engine_withdraw(struct request *request);

// Makes all async calls on a device fail, whatever their group, and the calls behind them.
void engine_cancel_async_launches(const char *reason);
// in_flight_adopt, under the engine's lock.
struct request *engine_adopt_in_flight(void);

// These fail one request, or all requests of a group, as interrupted. A request that has a `cause`
// fails with that cause instead. The requests are done when the function returns.
void engine_cancel(struct request *request, const char *reason);
void engine_cancel_group(struct group *group, const char *reason);
