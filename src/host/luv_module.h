// The module `luv`, with one change: an error in a callback is raised by `uv.run`, like any other
// error.
#pragma once

#include <lua.h>

int luv_module_open(lua_State *L);
