// Streams and events on this rank's accelerator. Both are kept for reuse, and never destroyed. Any
// thread may call these functions.
#pragma once

#include "device/accelerator.h"

// The longest wait for the device outside a collective, in nanoseconds.
void streams_set_timeout(uint64_t timeout);
// We poll, since a vendor's own wait has no deadline. The first two fail after the timeout.
bool streams_await(void *stream, struct error *error);
bool streams_await_event(void *event, struct error *error);
bool streams_await_without_timeout(void *stream, struct error *error);

// Each of these two fills in a NULL stream or event, which must be given back.
bool streams_take(void **stream, struct error *error);
bool streams_record(void **event, void *stream, struct error *error);
// These accept NULL, and leave NULL.
void streams_give_back(void **stream);
void streams_give_back_event(void **event);

// Records an event after the work that is on the main stream now. It stays NULL if there is none.
bool streams_mark_main(void **event, struct error *error);
// Later work on the stream waits for the event, unless that is NULL.
bool streams_order_after(void *stream, void *event, struct error *error);
bool streams_poll_event(void *event, bool *has_happened, struct error *error);

// The timer is two events. Read it once both have happened.
bool streams_mark_timer(bool is_end, void *stream, struct error *error);
bool streams_read_timer(double *seconds, struct error *error);
