// The small exchange that comes first in calls where a member cannot know by itself how much it
// will receive: objects, scatter, and all_to_all with counts.
#pragma once

#include "core/request.h"

static inline bool size_exchange_needed(const struct call *call) {
  return call->name == CALL_SCATTER || (call->name == CALL_ALL_TO_ALL && call->uneven) ||
         (call->name >= CALL_BROADCAST_OBJECT && call->name <= CALL_SPLIT);
}

// Makes request->transfer the exchange of terms.
void size_exchange_describe(struct request *request);
// After that exchange, checks the terms and allocates the output. Returns whether data must move;
// the gate has failed if the terms do not fit.
bool size_exchange_finish(struct request *request);

// Makes request->pieces from the rows to send and receive.
void size_exchange_lay_out_pieces(struct request *request);
