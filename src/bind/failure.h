// Failures of collectives as Lua values.
#pragma once

#include "bind/bind.h"
#include "core/request.h"

// Pushes the error value for a request that has failed. `location` is the file and line of its
// call.
void bind_push_failure(lua_State *L, const struct request *request, const char *group_name,
                       const char *location);
