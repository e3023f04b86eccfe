// What --inject and --trace add to a call. Neither costs more than one test when it is off.
#pragma once

#include "bind/work.h"

extern bool instrument_is_on;

// Before the work starts, and after its place is set. An injected error is raised from here.
void instrument_before(lua_State *L, struct work *work);
// After it has finished, and while it still holds its tensors. `failure` is NULL on success.
void instrument_after(struct work *work, const struct failure *failure);
