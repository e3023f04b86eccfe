// Makes all ranks launch the operations of different communicators in the same order. NCCL and
// similar libraries may deadlock otherwise, and a script's async work does not promise an order.
//
// Each rank has a launch lock, and a gate's operation runs only while the gate holds the locks of
// all its members. On each node, the gate's first member there is its leader. Once all members are
// at the gate, the leader acquires that node's locks in slot order, so the leaders of one node
// never wait in a cycle.
//
// Multi-node gates avoid cycles between nodes by key order: such a gate waits only for a multi-node
// gate with a greater key. Otherwise it yields, which means that it releases its locks on all nodes
// and retries. It does not retry until the lock that it missed is free, or it could block that
// lock's holder for ever.
#pragma once

#include "control/gate.h"

// One member's progress in acquiring the locks. It starts as all zeros.
struct launch_lock_state {
  enum {
    LAUNCH_LOCK_ACQUIRING,  // the leader acquires this node's locks
    LAUNCH_LOCK_REPORTING,  // the members tell each other whether any node has yielded
    LAUNCH_LOCK_YIELDING,   // a leader that has yielded waits until the lock that it missed is free
    LAUNCH_LOCK_RESTARTING, // the members meet before they try again
  } step;
  int next; // the slot whose lock is wanted next
  bool has_yielded;
};

// All members call this after they have passed the gate, until it returns true. Then the gate holds
// the locks of all its members. It never waits, and it overwrites the gate's lines.
bool launch_lock_acquire(struct gate *gate, struct launch_lock_state *state);
void launch_lock_release(const struct gate *gate, int member);
void launch_lock_release_all(const struct gate *gate);
