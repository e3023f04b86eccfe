// What --inject and --trace add to a call. While both are off, they cost only a test of
// instrument_is_on.
#pragma once

#include "bind/work.h"

extern bool instrument_is_on;

// Call this after last_call_begin, and before the work starts. It raises an injected error.
void instrument_before(lua_State *L, struct work *work);
// Call this after the work has finished, while its tensors still exist. `failure` is NULL on
// success.
void instrument_after(struct work *work, const struct failure *failure);
