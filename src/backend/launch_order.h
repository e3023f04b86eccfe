// Makes all ranks give the operations of different communicators to a device's library in one
// order. NCCL and similar libraries may deadlock otherwise, and a script's async work promises no
// order.
//
// Usually that takes no exchange but the one that compares the calls. With its first line, a member
// *promises* to launch nothing else before this call. If all members have promised, they launch as
// they pass the gate. A rank makes one promise at a time, so all launch in the order of passing.
//
// A promise may stay open for long, since a member may be late. A rank's other calls then come
// without one. Once all members of such a call are there, they take *rounds*. In each round a
// member says whether it has *reserved* its next launch for this call, and they launch once all
// have. If that passes over an open promise, no member may have an unfinished operation, so that
// the call cannot be waiting behind one. Where calls compete for a reservation, the gate with the
// lower key wins.
//
// With checks behind, an unchecked call meets nobody, so the script's own order is the one to keep.
#pragma once

#include "backend/backend.h"

// One member's progress. It starts as all zeros.
struct launch_turn {
  enum { TURN_OFFERING, TURN_PROMISED, TURN_BETWEEN_ROUNDS, TURN_IN_ROUND, TURN_LAUNCHING } step;
  unsigned rounds;
  uint64_t due; // of the next step
  uint64_t key;
  LIST_ENTRY(launch_turn) contenders;
};

// With checks behind, a call is issued, and may begin only when it is next. Sends and receives may
// pass each other. Any thread may call these.
void launch_order_issue(struct launch *launch);
bool launch_order_is_next(const struct launch *launch);
void launch_order_withdraw(struct launch *launch);

// Polled before a call's first line. Returns true with the flags for that line.
bool launch_order_offer(struct launch_turn *turn, bool may_promise, uint32_t *flags);
// All members poll this after they have passed the gate. Once it returns true, this rank launches
// nothing else until launch_order_release. It may overwrite the gate's lines. A caller that has
// made no offer goes straight to the rounds.
bool launch_order_acquire(struct gate *gate, struct launch_turn *turn);
// Also gives up a turn that has not been acquired yet.
void launch_order_release(struct launch_turn *turn);

// Counts the operations that the device has been given and has not finished.
void launch_order_count_unfinished(int change);
int launch_order_unfinished(void);
