// Taking turns in a library. NCCL and its kin may deadlock unless all ranks launch the operations
// of different communicators in one order, which a script's async work does not promise. So an
// operation runs only while it has the turn of every member's device. On each node the first
// member takes the turns, once all members are at the gate, in the order of local ranks. So the
// takers of one node never wait in a cycle. A gate that spans nodes waits only for another such
// gate with a greater key, and otherwise yields, so neither do those of several. It then takes
// nothing on any node until the turn that it missed is free, or it could block that turn's holder
// for ever.
#pragma once

#include "control/gate.h"

// All zeros is the start.
struct launch_lock_state {
  enum {
    LAUNCH_LOCK_ACQUIRING,
    LAUNCH_LOCK_REPORTING,
    LAUNCH_LOCK_YIELDING,
    LAUNCH_LOCK_RESTARTING
  } step;
  int next; // the local rank whose turn is wanted next
  bool has_yielded;
};

// Called by all members, once they have passed the gate, until it is true: the gate has the turns
// of all its members. It uses the gate's lines.
bool launch_lock_acquire(struct gate *gate, struct launch_lock_state *state);
void launch_lock_release(const struct gate *gate, int member);
void launch_lock_release_all(const struct gate *gate);
