// Groups as Lua values, and the state of this rank that their calls consult.
#include "bind/group.h"

#include "backend/cpu_library/team.h"
#include "base/clock.h"
#include "bind/async_work.h"
#include "bind/checks.h"
#include "bind/in_flight.h"
#include "bind/options.h"
#include "core/engine.h"
#include "device/streams.h"

#define COLLECT_EVERY_PAIRS 64

static int metatable;
static struct group_handle *world; // distrun.api.world keeps it alive
static uint64_t default_timeout = CLOCK_NEVER;
static bool restricted; // a guard or a signal handler is running, and may forbid calls

uint64_t bind_default_timeout(void) { return default_timeout; }

static struct group_handle *test_group(lua_State *L, int index) {
  return bind_test(L, index, BIND_GROUP, sizeof(struct group_handle));
}

struct group_handle *bind_check_group(lua_State *L, int index, const char *call) {
  struct group_handle *handle = test_group(L, index);
  if (!handle) {
    bind_raise(L, "%s: expected a group as self (use a colon), not %s", call,
               bind_describe(L, index));
  }
  if (!handle->group) {
    bind_raise(L, "%s: group %s has been freed", call, handle->name);
  }
  return handle;
}

struct group_handle *bind_world(lua_State *L) {
  if (!world) {
    bind_push_function(L, "distrun.api.world", "world");
    lua_call(L, 0, 1);
    world = bind_check_group(L, -1, "world");
    lua_pop(L, 1);
  }
  return world;
}

struct group *bind_unrestricted_group(const struct group_handle *handle) {
  if (!handle) {
    handle = world;
  }
  return handle && !restricted ? handle->group : NULL;
}

static void push_ranks(lua_State *L, const int *ranks, int count) {
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushinteger(L, ranks[i]);
    lua_rawseti(L, -2, i + 1);
  }
}

void bind_check_allowed(lua_State *L, const struct group *group, int peer, const char *call) {
  if (!restricted) {
    return;
  }
  bind_push_function(L, "distrun.process.collective_ban", "check");
  lua_pushstring(L, call);
  if (!group) {
    lua_newtable(L);
  } else if (peer < 0) {
    push_ranks(L, group->world_ranks, group->size);
  } else {
    push_ranks(L, &group->world_ranks[peer], 1);
  }
  lua_call(L, 2, 0);
}

// A group is small to Lua's collector, but each of its pairs holds a descriptor. So this collects
// whenever the number of pairs has grown enough.
static void collect_if_pairs_grew(lua_State *L) {
  static size_t least_pairs; // since the last collection
  size_t pairs = (size_t)team_count_all_pairs();
  least_pairs = size_min(least_pairs, pairs);
  if (pairs - least_pairs >= size_max(COLLECT_EVERY_PAIRS, least_pairs / 4)) {
    async_work_complete_finished(L, NULL);
    lua_gc(L, LUA_GCCOLLECT, 0);
    least_pairs = (size_t)team_count_all_pairs();
  }
}

static int new_group(lua_State *L) {
  collect_if_pairs_grew(L);
  size_t identity_length;
  const char *identity = luaL_checklstring(L, 1, &identity_length);
  const char *name = luaL_checkstring(L, 2);
  luaL_checktype(L, 3, LUA_TTABLE);
  const struct backend *backend = backend_find(luaL_checkstring(L, 4));
  luaL_argcheck(L, backend, 4, "no such backend");
  size_t size = lua_objlen(L, 3);
  int *ranks = lua_newuserdata(L, size * sizeof *ranks);
  for (size_t i = 0; i < size; i++) {
    lua_rawgeti(L, 3, (int)i + 1);
    ranks[i] = (int)lua_tointeger(L, -1);
    lua_pop(L, 1);
  }
  struct group_handle *handle = bind_new(L, BIND_GROUP, sizeof *handle, metatable);
  text_format(handle->name, sizeof handle->name, "%s", name);
  struct error error;
  handle->group = group_create(identity, identity_length, ranks, (int)size, backend, &error);
  if (!handle->group) {
    bind_raise(L, "cannot make group %s: %s", name, error.text);
  }
  memcpy(handle->group->name, handle->name, sizeof handle->name);
  return 1;
}

static int drop_group(lua_State *L) {
  struct group_handle *handle = test_group(L, 1);
  if (handle) {
    if (handle == world) {
      world = NULL;
    }
    group_release(handle->group);
    handle->group = NULL;
  }
  return 0;
}

static int free_group(lua_State *L) {
  const struct group_handle *handle = test_group(L, 1);
  if (handle && handle->group) {
    handle->group->is_freed = true;
  }
  drop_group(L);
  in_flight_release_finished();
  return 0;
}

static int rank(lua_State *L) {
  lua_pushinteger(L, bind_check_group(L, 1, "rank")->group->rank);
  return 1;
}

static int size(lua_State *L) {
  lua_pushinteger(L, bind_check_group(L, 1, "size")->group->size);
  return 1;
}

static int ranks(lua_State *L) {
  const struct group *group = bind_check_group(L, 1, "ranks")->group;
  push_ranks(L, group->world_ranks, group->size);
  return 1;
}

// Returns a group's name and whether the group is alive. Returns nothing for any other value.
static int group_name(lua_State *L) {
  const struct group_handle *handle = test_group(L, 1);
  if (!handle) {
    return 0;
  }
  lua_pushstring(L, handle->name);
  lua_pushboolean(L, handle->group != NULL);
  return 2;
}

static int has_failed(lua_State *L) {
  const struct group *group = bind_check_group(L, 1, "test")->group;
  lua_pushboolean(L, group->collectives.gate.failure || group->in_flight.gate.failure);
  return 1;
}

// cancel_work(group, reason, is_shrinking). The survivors of a shrink have stopped at different
// calls, so with checks behind their async calls on the device may never be matched.
static int cancel_work(lua_State *L) {
  struct group *group = bind_check_group(L, 1, "reset")->group;
  if (lua_toboolean(L, 3) && checks_are_behind()) {
    engine_cancel_async_launches(luaL_checkstring(L, 2));
  }
  in_flight_finish(L);
  engine_cancel_group(group, luaL_checkstring(L, 2));
  async_work_complete_finished(L, group);
  return 0;
}

// renew_group(group, epoch) calls group_renew. No work of the group may be pending.
static int renew_group(lua_State *L) {
  group_renew(bind_check_group(L, 1, "reset")->group, (uint64_t)luaL_optinteger(L, 2, 0));
  return 0;
}

// Fails the group's next call for every member, as if this rank had died. No work may be pending.
static int fail_group(lua_State *L) {
  struct gate *gate = &bind_check_group(L, 1, "spawn")->group->collectives.gate;
  uint64_t deadline = clock_now() + CLOCK_SECOND;
  while (!gate->area && !gate->failure && !gate_attach(gate) && clock_now() < deadline) {
    sched_yield();
  }
  gate->sequence++;
  gate_fail_here(gate, FAILURE_PEER_FAILED, "");
  return 0;
}

// Returns the world ranks of the members that took part in the group's latest synchronisation.
static int arrived_ranks(lua_State *L) {
  const struct group *group = bind_check_group(L, 1, "shrink")->group;
  const struct gate *gate = &group->collectives.gate;
  lua_newtable(L);
  for (int member = 0, count = 0; gate->area && member < group->size; member++) {
    if (gate_area_reached(gate->area, member, gate->sync_seq)) {
      lua_pushinteger(L, group->world_ranks[member]);
      lua_rawseti(L, -2, ++count);
    }
  }
  return 1;
}

// Returns this process's rank, the world size, its local rank, its node, the number of nodes, and
// the list of its node's ranks. The process must have control memory.
static int placement(lua_State *L) {
  luaL_argcheck(L, control.self, 0, "not a rank");
  lua_pushinteger(L, control.self->rank);
  lua_pushinteger(L, control.shared->world_size);
  lua_pushinteger(L, control.slot);
  lua_pushinteger(L, control.self->node);
  lua_pushinteger(L, control.shared->node_count);
  lua_createtable(L, control.shared->size, 0);
  for (int i = 0; i < control.shared->size; i++) {
    lua_pushinteger(L, control.shared->ranks[i].rank);
    lua_rawseti(L, -2, i + 1);
  }
  return 6;
}

static int set_timeout(lua_State *L) {
  default_timeout = options_timeout(L, 1, "init");
  streams_set_timeout(default_timeout);
  return 0;
}

static int set_collectives_banned(lua_State *L) {
  restricted = lua_toboolean(L, 1);
  return 0;
}

static int set_in_guard(lua_State *L) {
  if (control.self) {
    atomic_store(&control.self->guard_until, lua_toboolean(L, 1) ? CLOCK_NEVER : clock_now());
  }
  return 0;
}

void bind_open_group(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"new_group", new_group},
      {"free_group", free_group},
      {"group_name", group_name},
      {"cancel_work", cancel_work},
      {"renew_group", renew_group},
      {"arrived_ranks", arrived_ranks},
      {"fail_group", fail_group},
      {"placement", placement},
      {"set_timeout", set_timeout},
      {"set_collectives_banned", set_collectives_banned},
      {"set_in_guard", set_in_guard},
      {"has_failed", has_failed},
      {0},
  };
  luaL_register(L, NULL, functions);
  bind_push_section(L, "group_methods");
  luaL_register(L, NULL, (luaL_Reg[]){{"rank", rank}, {"size", size}, {"ranks", ranks}, {0}});
  lua_pop(L, 1);
  bind_push_section(L, "group_metatable");
  luaL_register(L, NULL, (luaL_Reg[]){{"__gc", drop_group}, {0}});
  metatable = luaL_ref(L, LUA_REGISTRYINDEX);
}
