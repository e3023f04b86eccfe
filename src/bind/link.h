// A blocking stream of frames as a Lua value.
#pragma once

#include "bind/bind.h"

// Pushes a link, which takes over the descriptor.
void bind_push_link(lua_State *L, int descriptor);
// -1 for a closed link, or any other value.
int bind_link_descriptor(lua_State *L, int index);
