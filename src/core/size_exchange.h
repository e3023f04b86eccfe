// The size exchange, which is a small collective that runs before the data moves. A call needs it
// if a member cannot know by itself how much it will receive: calls on objects, scatter, and
// all_to_all with counts.
#pragma once

#include "core/request.h"

static inline bool size_exchange_needed(const struct call *call) {
  return call->name == CALL_SCATTER || (call->name == CALL_ALL_TO_ALL && call->uneven) ||
         (call->name >= CALL_BROADCAST_OBJECT && call->name <= CALL_GUARD);
}

// Fills in request->transfer so that it performs the size exchange.
void size_exchange_describe(struct request *request);
// After the size exchange, checks the sizes and allocates the output. Returns whether any data must
// move. If the sizes do not fit, fails the gate and returns false.
bool size_exchange_finish(struct request *request);

// After the size exchange, whether the call moves objects that backend/select.h counts as large.
// Every member gets the same answer.
bool size_exchange_has_large_objects(const struct request *request);

// Makes request->pieces from the rows to send and receive.
void size_exchange_lay_out_pieces(struct request *request);
