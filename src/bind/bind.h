// The module distrun.native, and what its bindings share. lua/meta/native.lua describes it for Lua.
#pragma once

#include <lauxlib.h>
#include <lua.h>

#include "base/common.h"
#include "compute/element.h"

#define BIND_TYPE_CDATA 10

int bind_open(lua_State *L);

// Each of these adds its functions to the table on top of the stack.
void bind_open_options(lua_State *L);
void bind_open_tensor(lua_State *L);
void bind_open_tensor_methods(lua_State *L);
void bind_open_constructors(lua_State *L);
void bind_open_group(lua_State *L);
void bind_open_collectives(lua_State *L);
void bind_open_objects(lua_State *L);
void bind_open_async_work(lua_State *L);
void bind_open_link(lua_State *L);
void bind_open_network(lua_State *L);
void bind_open_external_rank(lua_State *L);
void bind_open_process(lua_State *L);
void bind_open_system(lua_State *L);
void bind_open_timed_write(lua_State *L);
void bind_open_device(lua_State *L);
void bind_open_fast_path(lua_State *L);
void bind_open_timing(lua_State *L);
void bind_open_editor(lua_State *L);
void bind_open_json(lua_State *L);
void bind_open_supervisor_link(lua_State *L);
void bind_open_checks(lua_State *L);
void bind_open_tensor_arithmetic(lua_State *L);
void bind_open_tensor_parts(lua_State *L);
void bind_open_tensor_sort(lua_State *L);
void bind_open_tensor_summaries(lua_State *L);
void bind_open_split(lua_State *L);
void bind_open_matmul(lua_State *L);
void bind_open_gpu_health(lua_State *L);
void bind_open_instrument(lua_State *L);

// Pushes require(module)[name].
void bind_push_function(lua_State *L, const char *module, const char *name);
// Pushes the field `name` of the table on top of the stack. If the field is nil, first sets it to a
// new table.
void bind_push_section(lua_State *L, const char *name);

// Returns whether a chunk name is that of one of distrun's embedded modules.
bool bind_is_our_chunk(const char *source);
// These two take a frame that lua_getinfo has filled in with "Sl". They allocate nothing, so a
// signal handler may call them.
bool bind_is_users_frame(const lua_Debug *frame);
void bind_format_location(const lua_Debug *frame, char *location, size_t capacity);
// Writes the file and line of the innermost frame of the user's code, or an empty text if there is
// no such frame.
void bind_locate(lua_State *L, char *location, size_t capacity);
// Raises an error message that starts with the file and line of the user's code.
_Noreturn void bind_raise(lua_State *L, const char *format, ...) PRINTF_LIKE(2);
// Returns a value as an error message shows it. The text stays on the stack.
const char *bind_describe(lua_State *L, int index);

// Each of our userdata starts with a tag, which is much cheaper to check than its metatable.
enum bind_tag { BIND_TENSOR = 0x7d1e5001, BIND_GROUP, BIND_WORK, BIND_LINK };

// Pushes a userdata that is all zeros but for its tag. `metatable` is a reference from luaL_ref.
void *bind_new(lua_State *L, enum bind_tag tag, size_t bytes, int metatable);

// Returns the userdata at `index` if it has this tag and size, or else NULL.
static inline void *bind_test(lua_State *L, int index, enum bind_tag tag, size_t bytes) {
  enum bind_tag *found = lua_touserdata(L, index);
  // The length of a light userdata is 0.
  return found && lua_objlen(L, index) == bytes && *found == tag ? found : NULL;
}

size_t bind_count_entries(lua_State *L, int table);

// Reads a number or a 64-bit integer cdata. Returns false for any other value.
bool bind_to_scalar(lua_State *L, int index, struct scalar *scalar);
// Pushes a number if that is exact, and otherwise a 64-bit integer cdata.
void bind_push_scalar(lua_State *L, struct scalar scalar);
// Pushes a void * cdata.
void bind_push_pointer(lua_State *L, const void *pointer);
// Returns the whole number at `index`. Unless it is from `least` to `most`, raises "`call`: `what`
// must be...".
size_t bind_check_whole(lua_State *L, int index, size_t least, size_t most, const char *call,
                        const char *what);
#define BIND_WHOLE_LIMIT ((size_t)1 << 53)

static inline void bind_set_number(lua_State *L, const char *key, double number) {
  lua_pushnumber(L, number);
  lua_setfield(L, -2, key);
}

static inline void bind_set_text(lua_State *L, const char *key, const char *text) {
  lua_pushstring(L, text);
  lua_setfield(L, -2, key);
}

static inline int bind_push_nil_error(lua_State *L, const char *reason) {
  lua_pushnil(L);
  lua_pushstring(L, reason);
  return 2;
}
