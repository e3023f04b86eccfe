// The job's key-value store.
#pragma once

#include "supervisor/link.h"

// Replies on `link`. The reply to a get waits until its key is set. The caller must have checked
// that the request's rank is one of the world.
void store_serve(struct link *link, const struct message_store_request *request);
