// Async work: the Lua value that a call with `async = true` returns.
#pragma once

#include "bind/work.h"

// Pushes a new, cleared work, for the caller to pass to work_begin and work_add.
struct work *async_work_push(lua_State *L);

// Hands the work's requests to the background thread, and pushes the work as the call's one result.
// Everything that the requests point to must be on the stack, and the work keeps all of it alive.
int async_work_start(lua_State *L, struct work *work);

// Completes the work that has finished but that the script has not waited for, so that its tensors
// can be freed. Work that has failed stays pending until the script asks for its outcome, unless it
// belongs to the group `recovered`, which may be NULL.
void async_work_complete_finished(lua_State *L, const struct group *recovered);
