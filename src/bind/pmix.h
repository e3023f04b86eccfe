// A PMIx client for Lua.
#pragma once

#include "bind/bind.h"

// Adds its functions to the table on top of the stack.
void bind_open_pmix(lua_State *L);
