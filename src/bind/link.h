// A blocking stream of frames as a Lua value.
#pragma once

#include "base/frame.h"
#include "bind/bind.h"

struct link_handle {
  enum bind_tag tag;
  int descriptor;
  bool reads_exactly; // no further than the frame, since a supervisor may take it over
  struct frame_reader reader;
  struct cipher_keys keys;
};

// Pushes a link, which takes over the descriptor.
struct link_handle *bind_push_link(lua_State *L, int descriptor);
// The first argument.
struct link_handle *bind_check_link(lua_State *L);
// -1 for a closed link, or any other value.
int bind_link_descriptor(lua_State *L, int index);

// The further methods of links, from network.c.
extern const luaL_Reg bind_network_methods[];
