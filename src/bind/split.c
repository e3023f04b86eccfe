// The exchange of a split. With many members, decoding every member's choice in Lua would take
// seconds.
#include <stdlib.h>

#include "bind/tensor.h"
#include "bind/work.h"

enum { GROUP = 1, COLOR, KEY, SPLITS, TIMEOUT };

// It fits in a gate's line, so the exchange is one synchronisation.
struct choice {
  uint64_t color; // a digest
  double key;
  uint32_t splits;
  int32_t member;
};

static int compare_choices(const void *first, const void *second) {
  const struct choice *a = first;
  const struct choice *b = second;
  return (a->key != b->key ? a->key < b->key : a->member < b->member) ? -1 : 1;
}

// exchange_colors(group, color, key, splits, timeout) returns the ranks in `group` of the members
// that gave the same string as their color, ordered by key. It also returns the `splits` of the
// first one.
static int exchange_colors(lua_State *L) {
  lua_settop(L, TIMEOUT);
  struct group_handle *handle = bind_check_group(L, GROUP, "split");
  size_t size = (size_t)handle->group->size;
  struct choice own = {.key = luaL_checknumber(L, KEY),
                       .splits = (uint32_t)luaL_checknumber(L, SPLITS),
                       .member = handle->group->rank};
  size_t length;
  const char *color = luaL_checklstring(L, COLOR, &length);
  for (size_t i = 0; i < length; i++) {
    own.color = digest_add(own.color, (uint8_t)color[i] + 1U);
  }
  struct work work;
  work_clear(&work);
  work_begin(L, &work, handle, lua_isnil(L, TIMEOUT) ? 0 : TIMEOUT, "split");
  struct request *request = work_add(L, &work, CALL_SPLIT, -1, false, "split");
  tensor_wrap(&work.scalar, &work.scalar_storage, &device_cpu,
              &(struct layout){DTYPE_U8, 1, {sizeof own}}, &own);
  struct choice *choices = lua_newuserdata(L, size * sizeof own);
  struct tensor all;
  struct storage storage;
  tensor_wrap(&all, &storage, &device_cpu, &(struct layout){DTYPE_U8, 1, {size * sizeof own}},
              choices);
  request->input = &work.scalar;
  request->output = &all;
  request->device = &device_cpu;
  work_run(L, &work);
  size_t count = 0;
  for (size_t i = 0; i < size; i++) {
    if (choices[i].color == own.color) {
      choices[count++] = choices[i];
    }
  }
  qsort(choices, count, sizeof own, compare_choices);
  lua_createtable(L, (int)count, 0);
  for (size_t i = 0; i < count; i++) {
    lua_pushinteger(L, choices[i].member);
    lua_rawseti(L, -2, (int)i + 1);
  }
  lua_pushnumber(L, choices[0].splits);
  return 2;
}

void bind_open_split(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"exchange_colors", exchange_colors}, {0}});
}
