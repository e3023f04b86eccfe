// The backends for Lua: listing, probing, initializing and finalizing them through their tables.
// lua/meta/backend.lua describes each function.
#include "bind/backend.h"

#include "backend/backend.h"
#include "backend/phases.h"

static void set_boolean(lua_State *L, const char *key, bool value) {
  lua_pushboolean(L, value);
  lua_setfield(L, -2, key);
}

static const struct backend *check_backend(lua_State *L, int index) {
  const struct backend *backend = backend_find(luaL_checkstring(L, index));
  luaL_argcheck(L, backend, index, "no such backend");
  return backend;
}

static int list_backends(lua_State *L) {
  lua_newtable(L);
  for (int i = 0; backend_all[i]; i++) {
    const struct backend *backend = backend_all[i];
    lua_createtable(L, 0, 7);
    bind_set_text(L, "name", backend->public_name ? backend->public_name : backend->name);
    bind_set_text(L, "library_name", backend->name);
    bind_set_text(L, "device", backend->device->type);
    set_boolean(L, "is_builtin", backend->is_builtin);
    set_boolean(L, "is_single_node", backend->is_single_node);
    set_boolean(L, "needs_mpi_launcher", backend->needs_mpi_launcher);
    set_boolean(L, "has_init", backend->init != NULL);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

static int probe_backend(lua_State *L) {
  struct backend_status status = {0};
  bool available = check_backend(L, 1)->probe(&status);
  lua_newtable(L);
  set_boolean(L, "available", available);
  bind_set_text(L, "version", *status.version ? status.version : NULL);
  bind_set_text(L, "library", status.library);
  bind_set_text(L, "reason", available ? NULL : status.reason.text);
  return 1;
}

// Leaves the field's value on the stack.
static int check_integer_field(lua_State *L, int table, const char *key) {
  lua_getfield(L, table, key);
  return (int)luaL_checkinteger(L, -1);
}

static int init_backend(lua_State *L) {
  const struct backend *backend = check_backend(L, 1);
  luaL_checktype(L, 2, LUA_TTABLE);
  struct backend_world world = {.interface = luaL_checkstring(L, 3)};
  world.rank = check_integer_field(L, 2, "rank");
  world.size = check_integer_field(L, 2, "world_size");
  world.local_rank = check_integer_field(L, 2, "local_rank");
  world.local_size = check_integer_field(L, 2, "local_world_size");
  struct error error;
  bool succeeded = !backend->init || backend->init(&world, &error);
  lua_pushstring(L, succeeded ? NULL : error.text);
  return 1;
}

static int finalize_backends(lua_State *L) {
  lua_pushboolean(L, backend_finalize_all());
  return 1;
}

static int backend_thresholds(lua_State *L) {
  const struct backend *backend = backend_find(luaL_checkstring(L, 1));
  lua_Integer size = luaL_checkinteger(L, 2);
  size_t bytes[BACKEND_THRESHOLD_LIMIT];
  struct error error;
  int count = backend && size > 0 && control_ensure(&error)
                  ? backend->algorithm_thresholds((int)size, bytes)
                  : 0;
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushnumber(L, (double)bytes[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

static int count_library_transfers(lua_State *L) {
  lua_pushnumber(L, (double)phases_count_transfers());
  return 1;
}

void bind_open_backend(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"list_backends", list_backends},
      {"probe_backend", probe_backend},
      {"init_backend", init_backend},
      {"finalize_backends", finalize_backends},
      {"backend_thresholds", backend_thresholds},
      {"count_library_transfers", count_library_transfers},
      {0},
  };
  luaL_register(L, NULL, functions);
}
