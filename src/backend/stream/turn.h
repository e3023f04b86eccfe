// Taking turns on the devices. NCCL and its kin may deadlock unless all ranks launch the operations
// of different communicators in one order, which a script's async work does not promise. So an
// operation runs only while it has the turn of every member's device. On each node the first
// member takes the turns, once all members are at the gate, in the order of local ranks. So the
// takers of one node never wait in a cycle. A gate that spans nodes waits only for another such
// gate with a greater key, and otherwise yields, so neither do those of several. It then takes
// nothing on any node until the turn that it missed is free, or it could block that turn's holder
// for ever.
#pragma once

#include "core/gate.h"

enum turn_outcome { TURN_TAKEN, TURN_WAITING, TURN_YIELDED };

// Takes the turns that are free, from local rank `*next` on, if that is up to this member.
enum turn_outcome turn_take_all(const struct gate *gate, int *next);
bool turn_is_free(int local_rank);
// Gives back all that turn_take_all has taken here.
void turn_give_up(const struct gate *gate);
void turn_give_back(const struct gate *gate, int member);
