// What a channel adds to a gate: both ends always agree on whether a send has happened.
//
// After a failure, each end moves on to the channel's next generation, which has a new area. So a
// failure concerns only one send, and the end that comes later finds it in its turn.
#pragma once

#include "control/gate.h"

// Called instead of attaching to a new area. Returns true if the gate has failed, because the other
// end has given this generation up in the same way as the one before.
bool gate_channel_take_repeat(struct gate *gate);
// Called after the gate has been attached to a new area.
void gate_channel_open(struct gate *gate);
// Leaves a failed generation for the next one.
void gate_channel_renew(struct gate *gate);
// Leaves the channel for good, before its area is released.
void gate_channel_close(struct gate *gate, enum gate_leave_reason leave_reason);

// Never waits. Returns true once both ends have arrived, and it is decided that both pass.
bool gate_channel_poll(struct gate *gate);
// Called by an end that wants to fail the gate. Returns false if it must not: either the
// synchronisation that it waits for has passed, or gate->failure now has the other end's failure.
bool gate_channel_may_fail(struct gate *gate, const struct failure *failure);
// For a channel between nodes, returns the failure that the other end has sent, for the caller to
// free, or NULL.
struct failure *gate_channel_receive_failure(struct gate *gate);

// For a receiver between two calls: whether the sender has begun a send, even one that it has given
// up since. The caller polls the links to other nodes.
bool gate_channel_has_send(struct gate *gate);
