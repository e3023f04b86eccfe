// Reads options. Lua interns its strings, so the name of an option or of an op is recognised by its
// address.
#include "bind/options.h"

#include <stdlib.h>

#include "base/clock.h"

static const char *const key_names[OPTION_COUNT] = {
#define X(NAME, name) #name,
    OPTIONS(X)
#undef X
};
static const void *keys[OPTION_COUNT];
static const void *ops[OP_COUNT];

static const void *intern(lua_State *L, const char *name) {
  lua_pushstring(L, name);
  const void *interned = lua_topointer(L, -1);
  luaL_ref(L, LUA_REGISTRYINDEX);
  return interned;
}

// describe_dtype(name) returns distrun's name for the dtype, its size, and whether it is real.
// Returns nothing if `name` is not a dtype.
static int describe_dtype(lua_State *L) {
  enum dtype dtype = dtype_from_name(luaL_checkstring(L, 1));
  if (dtype == DTYPE_COUNT) {
    return 0;
  }
  lua_pushstring(L, dtype_names[dtype]);
  lua_pushinteger(L, (lua_Integer)dtype_size(dtype));
  lua_pushboolean(L, dtype_is_real(dtype));
  return 3;
}

void bind_open_options(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"describe_dtype", describe_dtype}, {0}});
  bind_push_section(L, "dtypes");
  for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
    lua_pushstring(L, dtype_names[dtype]);
    lua_rawseti(L, -2, dtype + 1);
  }
  lua_pop(L, 1);
  bind_push_section(L, "ops");
  for (int op = 0; op < OP_COUNT; op++) {
    bind_set_number(L, op_names[op], op);
  }
  for (int option = 0; option < OPTION_COUNT; option++) {
    keys[option] = intern(L, key_names[option]);
  }
  for (int op = 0; op < OP_COUNT; op++) {
    ops[op] = intern(L, op_names[op]);
  }
}

RARE static _Noreturn void raise_unknown(lua_State *L, int index, const char *call,
                                         const char *what, const char *const *names, int count,
                                         unsigned allowed) {
  bind_push_function(L, "distrun.util.validate", "unknown");
  lua_pushstring(L, what);
  lua_pushvalue(L, index);
  lua_newtable(L);
  for (int i = 0, length = 0; i < count; i++) {
    if (allowed >> i & 1) {
      lua_pushstring(L, names[i]);
      lua_rawseti(L, -2, ++length);
    }
  }
  lua_call(L, 3, 1);
  bind_raise(L, "%s: %s", call, lua_tostring(L, -1));
}

void options_read(lua_State *L, int index, unsigned allowed, const char *call,
                  struct options *options) {
  *options = (struct options){0};
  int top = lua_gettop(L);
  if (top < index) {
    return;
  }
  if (top > index && !lua_isnil(L, index + 1)) {
    bind_raise(L, "%s: too many arguments; options go in one trailing table", call);
  }
  int type = lua_type(L, index);
  if (type == LUA_TNIL) {
    return;
  }
  if (type != LUA_TTABLE) {
    bind_raise(L, "%s: options go in one trailing table, not %s", call, bind_describe(L, index));
  }
  lua_pushnil(L);
  while (lua_next(L, index)) {
    const void *key = lua_topointer(L, -2);
    int option = 0;
    while (option < OPTION_COUNT && keys[option] != key) {
      option++;
    }
    if (!(allowed >> option & 1)) {
      raise_unknown(L, top + 1, call, "option", key_names, OPTION_COUNT, allowed);
    }
    lua_insert(L, -2);
    options->at[option] = ++top;
  }
}

bool options_boolean(lua_State *L, int index, const char *call, const char *name) {
  if (index && !lua_isboolean(L, index)) {
    bind_raise(L, "%s: %s must be true or false, not %s", call, name, bind_describe(L, index));
  }
  return index && lua_toboolean(L, index);
}

enum op options_op(lua_State *L, int index, const char *call) {
  const void *name = lua_topointer(L, index);
  for (int op = 0; op < OP_COUNT; op++) {
    if (ops[op] == name) {
      return (enum op)op;
    }
  }
  raise_unknown(L, index, call, "op", op_names, OP_COUNT, ~0U);
}

enum dtype options_dtype(lua_State *L, int index, const char *call) {
  enum dtype dtype =
      lua_type(L, index) == LUA_TSTRING ? dtype_from_name(lua_tostring(L, index)) : DTYPE_COUNT;
  if (dtype == DTYPE_COUNT) {
    raise_unknown(L, index, call, "dtype", dtype_names, DTYPE_COUNT, ~0U);
  }
  return dtype;
}

uint64_t options_timeout(lua_State *L, int index, const char *call) {
  double seconds = lua_type(L, index) == LUA_TNUMBER ? lua_tonumber(L, index) : -1;
  if (!(seconds >= 0)) {
    bind_push_function(L, "distrun.util.validate", "duration");
    lua_pushstring(L, call);
    lua_pushliteral(L, "timeout");
    lua_pushvalue(L, index);
    lua_call(L, 3, 1);
    seconds = lua_tonumber(L, -1);
    lua_pop(L, 1);
  }
  return seconds == 0 ? CLOCK_NEVER : clock_from_seconds(seconds);
}
