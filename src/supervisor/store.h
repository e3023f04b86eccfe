// The job's key-value store.
#pragma once

#include "supervisor/link.h"

// Serves a FRAME_STORE_* request. The reply to a get waits until its key is set.
void store_serve(struct link *link, struct frame *frame);
