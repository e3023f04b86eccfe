// Runs requests, and holds the one loop in which a rank waits. Called by the script's thread.
#pragma once

#include "core/request.h"

// Starts the thread that advances requests while the script computes, unless it is running.
bool engine_start_background(struct error *error);

// Whether no request is queued.
bool engine_is_idle(void);

// Queues a request behind those of its lane. Without `background`, the caller waits for it next.
void engine_submit(struct request *request, bool background);

// Called before each sleep. Returning a reason cancels the request, as interrupted.
typedef const char *engine_before_sleep(void *context);

// Returns when the request is done, and advances all other work meanwhile. Submits it if need be.
void engine_wait(struct request *request, engine_before_sleep *attend, void *context);

// Fails a submitted request, or all of a group's, as interrupted, or with its `cause` if it has
// one. They are done on return.
void engine_cancel(struct request *request, const char *reason);
void engine_cancel_group(struct group *group, const char *reason);
