// Groups as Lua values.
#pragma once

#include "bind/bind.h"
#include "core/group.h"

struct group_handle {
  enum bind_tag tag;
  struct group *group; // NULL once freed
  char name[CONTROL_GROUP_NAME_BYTES];
};

struct group_handle *bind_check_group(lua_State *L, int index, const char *call);
// Returns the world group. The first call joins the world.
struct group_handle *bind_world(lua_State *L);

// Returns the group of `handle`, or the world if `handle` is NULL. Returns NULL if that group does
// not exist, or while calls must go through bind_check_allowed.
struct group *bind_unrestricted_group(const struct group_handle *handle);

// Returns the timeout for a call that has no `timeout` option.
uint64_t bind_default_timeout(void);

// Raises if a guard or a signal handler forbids a call on `group`. `peer` is -1 for a collective.
// If `group` is NULL, raises if the script may not wait at all.
void bind_check_allowed(lua_State *L, const struct group *group, int peer, const char *call);
