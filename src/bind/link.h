// A link as a Lua value.
#pragma once

#include "base/frame.h"
#include "base/message.h"
#include "bind/bind.h"

struct link_handle {
  enum bind_tag tag;
  int descriptor;
  // The link was made by `connect` or `accept`. A supervisor may take such a link over, so we never
  // read beyond the end of a frame.
  bool is_connection;
  bool was_silent; // the kernel has ended the connection, because the peer did not answer
  struct frame_reader reader;
  struct cipher_keys keys;
};

// Pushes a link, which takes over the descriptor.
struct link_handle *bind_push_link(lua_State *L, int descriptor);
// Returns the link that is the first argument.
struct link_handle *bind_check_link(lua_State *L);
// Returns -1 for a closed link, and for a value that is not a link.
int bind_link_descriptor(lua_State *L, int index);

// Returns false if the other side has gone.
bool bind_link_send(struct link_handle *link, const union message *message);

// The further methods of links, from network.c.
extern const luaL_Reg bind_network_methods[];
