// The module distrun.native, and what its bindings share.
#include "bind/bind.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "bind/modules.h"

RARE void bind_push_function(lua_State *L, const char *module, const char *name) {
  // The module is cached in the registry, because test runners unload modules and scripts replace
  // `require`.
  lua_getfield(L, LUA_REGISTRYINDEX, module);
  if (lua_isnil(L, -1)) {
    lua_pop(L, 1);
    lua_getglobal(L, "require");
    lua_pushstring(L, module);
    lua_call(L, 1, 1);
    lua_pushvalue(L, -1);
    lua_setfield(L, LUA_REGISTRYINDEX, module);
  }
  lua_getfield(L, -1, name);
  lua_remove(L, -2);
}

void bind_push_section(lua_State *L, const char *name) { luaL_findtable(L, -1, name, 0); }

bool bind_is_our_chunk(const char *source) {
  return strncmp(source, MODULES_CHUNK_PREFIX, strlen(MODULES_CHUNK_PREFIX)) == 0;
}

// Returns whether a chunk belongs to busted or luassert. The system installs them below lua/5.1/,
// and the release archive has them below lua/.
static bool is_test_library(const char *source) {
  const char *lua = strstr(source, "/lua/");
  if (!lua) {
    return false;
  }
  const char *name = lua + strlen("/lua/");
  if (strncmp(name, "5.1/", 4) == 0) {
    name += 4;
  }
  return strncmp(name, "busted/", 7) == 0 || strncmp(name, "luassert/", 9) == 0;
}

bool bind_is_users_frame(const lua_Debug *frame) {
  return frame->currentline > 0 && !bind_is_our_chunk(frame->source) &&
         !is_test_library(frame->source);
}

void bind_format_location(const lua_Debug *frame, char *location, size_t capacity) {
  // Lua's short_src loses the start of any path over 60 bytes, so the whole path is used if it
  // fits.
  bool whole = frame->source[0] == '@' && strlen(frame->source) + 16 < capacity;
  text_format(location, capacity, "%s:%d", whole ? frame->source + 1 : frame->short_src,
              frame->currentline);
}

RARE void bind_locate(lua_State *L, char *location, size_t capacity) {
  lua_Debug frame;
  location[0] = '\0';
  for (int level = 1; lua_getstack(L, level, &frame) && lua_getinfo(L, "Sl", &frame); level++) {
    if (bind_is_users_frame(&frame)) {
      bind_format_location(&frame, location, capacity);
      return;
    }
  }
}

RARE _Noreturn void bind_raise(lua_State *L, const char *format, ...) {
  char location[256];
  char message[1024];
  bind_locate(L, location, sizeof location);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  lua_pushfstring(L, "%s%s%s", location, *location ? ": " : "", message);
  lua_error(L);
  abort();
}

RARE const char *bind_describe(lua_State *L, int index) {
  if (lua_isnone(L, index)) {
    return "nothing";
  }
  lua_pushvalue(L, index);
  bind_push_function(L, "distrun.util.validate", "describe");
  lua_insert(L, -2);
  lua_call(L, 1, 1);
  return lua_tostring(L, -1);
}

void *bind_new(lua_State *L, enum bind_tag tag, size_t bytes, int metatable) {
  enum bind_tag *object = memset(lua_newuserdata(L, bytes), 0, bytes);
  *object = tag;
  lua_rawgeti(L, LUA_REGISTRYINDEX, metatable);
  lua_setmetatable(L, -2);
  return object;
}

size_t bind_count_entries(lua_State *L, int table) {
  size_t entries = 0;
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
    entries++;
  }
  return entries;
}

bool bind_to_scalar(lua_State *L, int index, struct scalar *scalar) {
  int type = lua_type(L, index);
  if (type != BIND_TYPE_CDATA) {
    *scalar = scalar_real(lua_tonumber(L, index));
    return type == LUA_TNUMBER;
  }
  const void *payload = lua_topointer(L, index);
  lua_pushvalue(L, index);
  bind_push_function(L, "distrun.util.cdata", "is_signed");
  lua_insert(L, -2);
  lua_call(L, 1, 1);
  bool is_integer = !lua_isnil(L, -1);
  if (is_integer) {
    *scalar = scalar_integer(lua_toboolean(L, -1), *(const uint64_t *)payload);
  }
  lua_pop(L, 1);
  return is_integer;
}

void bind_push_scalar(lua_State *L, struct scalar scalar) {
  bool negative = scalar.kind == SCALAR_SIGNED && (int64_t)scalar.bits < 0;
  if ((negative ? 0 - scalar.bits : scalar.bits) <= BIND_WHOLE_LIMIT) {
    double number = scalar_to_f64(scalar);
    // LuaJIT keeps pointers in the spare bits of NaNs, so an arbitrary NaN would pass for one.
    lua_pushnumber(L, number == number ? number : NAN);
    return;
  }
  bind_push_function(L, "distrun.util.cdata", "integer");
  lua_pushboolean(L, scalar.kind == SCALAR_SIGNED);
  lua_pushlstring(L, (const char *)&scalar.bits, sizeof scalar.bits);
  lua_call(L, 2, 1);
}

void bind_push_pointer(lua_State *L, const void *pointer) {
  bind_push_function(L, "distrun.util.cdata", "pointer");
  lua_pushlstring(L, (const char *)&pointer, sizeof pointer);
  lua_call(L, 1, 1);
}

size_t bind_check_whole(lua_State *L, int index, size_t least, size_t most, const char *call,
                        const char *what) {
  struct scalar scalar;
  double number = bind_to_scalar(L, index, &scalar) ? scalar_to_f64(scalar) : NAN;
  if (number >= (double)least && number <= (double)most && number == (double)(size_t)number) {
    return (size_t)number;
  }
  if (most == BIND_WHOLE_LIMIT) {
    bind_raise(L, "%s: %s must be a whole number from %zu to 2^53, not %s", call, what, least,
               bind_describe(L, index));
  }
  bind_raise(L, "%s: %s must be a whole number from %zu to %zu, not %s", call, what, least, most,
             bind_describe(L, index));
}

static int locate(lua_State *L) {
  char location[256];
  bind_locate(L, location, sizeof location);
  lua_pushstring(L, location);
  return 1;
}

int bind_open(lua_State *L) {
  static void (*const parts[])(lua_State *) = {
      bind_open_options,
      bind_open_tensor,
      bind_open_tensor_methods,
      bind_open_constructors,
      bind_open_group,
      bind_open_collectives,
      bind_open_objects,
      bind_open_async_work,
      bind_open_link,
      bind_open_process,
      bind_open_system,
      bind_open_timed_write,
      bind_open_json,
      bind_open_device,
      bind_open_instrument,
      bind_open_checks,
      bind_open_supervisor_link,
      bind_open_fast_path,
      bind_open_timing,
      bind_open_editor,
      bind_open_network,
      bind_open_external_rank,
      bind_open_matmul,
      bind_open_split,
      bind_open_tensor_arithmetic,
      bind_open_tensor_parts,
      bind_open_tensor_sort,
      bind_open_tensor_summaries,
      bind_open_gpu_health,
  };
  lua_createtable(L, 0, 64);
  int module = lua_gettop(L);
  bind_set_text(L, "version", DISTRUN_VERSION);
  lua_pushcfunction(L, locate);
  lua_setfield(L, module, "locate");
  for (size_t i = 0; i < LENGTH(parts); i++) {
    parts[i](L);
    lua_settop(L, module);
  }
  return 1;
}
