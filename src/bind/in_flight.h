// The script's side of blocking calls that have returned while their device is still at work
// (core/in_flight.h). Reading from the device waits for them, and raises their failure.
#pragma once

#include "bind/bind.h"
#include "core/request.h"

// Keeps the group, one of whose calls has just been left in flight, until that call has ended.
void in_flight_keep(struct group *group);
// Lets go of the groups whose calls have all succeeded.
void in_flight_release_finished(void);

// Waits for all such calls, and raises the failure of one if any have failed. A signal handler
// cannot free the two tensors meanwhile. They may be NULL.
void in_flight_await(lua_State *L, const struct tensor *first, const struct tensor *second);
// Waits for them too, for a call on the device that has failed and may only have inherited its
// failure. Returns false with the error to raise on the stack, if there is an earlier one.
bool in_flight_await_before_failure(lua_State *L);
// Waits for them before a recovery. A failure gets a warning, unless the script has been given one
// since the call.
void in_flight_finish(lua_State *L);
void in_flight_note_failure_given(void);
