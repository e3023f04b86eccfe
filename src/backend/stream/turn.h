// Taking turns on the devices. NCCL and its kin may deadlock unless all ranks launch the operations
// of different communicators in one order, which a script's async work does not promise. So an
// operation runs only while it has the turn of every member's device. Member 0 takes the turns,
// once all members are at the gate, in the order of local ranks, so that takers never wait in a
// cycle.
#pragma once

#include "core/gate.h"

// Takes the turns that are free, from local rank `*next` on. True once it has them all.
bool turn_take_all(const struct gate *gate, int *next);
void turn_give_back(const struct gate *gate, int member);
