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
// The world group, which is joined at first use.
struct group_handle *bind_world(lua_State *L);

// The group of a handle, or for NULL the world. NULL if there is none, or if calls must be checked.
struct group *bind_unrestricted_group(const struct group_handle *handle);

// The timeout of a call that gives none.
uint64_t bind_default_timeout(void);

// Raises if a guard or a signal handler forbids a call on `group`; `peer` is -1 for a collective.
// Without a group, asks whether the script may wait at all.
void bind_check_allowed(lua_State *L, const struct group *group, int peer, const char *call);
