// By itself, luv prints a callback's error, loses its value, and exits with 255.
#include "host/luv_module.h"

#include <luv.h>

#include "bind/bind.h"

static bool is_running;
static int first_error = LUA_NOREF; // of the callbacks in this run

static int call_callback(lua_State *L, int arguments, int results, int flags) {
  if (!is_running) {
    return luv_cfpcall(L, arguments, results, flags);
  }
  int base = lua_gettop(L) - arguments;
  bind_push_function(L, "distrun.util.failure", "pass"); // It remembers the traceback.
  lua_insert(L, base);
  int status = lua_pcall(L, arguments + 1, LUA_MULTRET, 0);
  if (status == 0 && lua_toboolean(L, base)) {
    lua_remove(L, base);
    if (results != LUA_MULTRET) {
      lua_settop(L, base - 1 + results);
    }
    return lua_gettop(L) - base + 1;
  }
  if (first_error == LUA_NOREF) {
    first_error = luaL_ref(L, LUA_REGISTRYINDEX);
  }
  lua_settop(L, base - 1);
  uv_stop(luv_loop(L));
  return -LUA_ERRRUN;
}

static int run(lua_State *L) {
  bool was_running = is_running;
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_insert(L, 1);
  is_running = true;
  int status = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
  is_running = was_running;
  if (first_error != LUA_NOREF) {
    lua_rawgeti(L, LUA_REGISTRYINDEX, first_error);
    luaL_unref(L, LUA_REGISTRYINDEX, first_error);
    first_error = LUA_NOREF;
    status = LUA_ERRRUN;
  }
  return status == 0 ? lua_gettop(L) : lua_error(L);
}

int luv_module_open(lua_State *L) {
  luv_set_callback(L, call_callback);
  luaopen_luv(L);
  lua_getfield(L, -1, "run");
  lua_pushcclosure(L, run, 1);
  lua_setfield(L, -2, "run");
  return 1;
}
