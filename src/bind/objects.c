// The calls that move strings of any length, or no data at all: the calls on objects, guards,
// split, reset and shrink. The Lua modules that make these calls have checked the arguments.
#include "bind/tensor.h"
#include "bind/work.h"

enum { GROUP = 1, NAME, BYTES, TARGET, TIMEOUT, LENGTHS, DECODE };

// Returns an array with the number for each member from the list at the stack index `list`. If
// `list` is 0, each number is REQUEST_UNKNOWN_ROWS. The array's userdata stays on the stack.
static size_t *push_rows(lua_State *L, int members, int list) {
  size_t *rows = lua_newuserdata(L, (size_t)members * sizeof *rows);
  for (int i = 0; i < members; i++) {
    rows[i] = REQUEST_UNKNOWN_ROWS;
    if (list) {
      lua_rawgeti(L, list, i + 1);
      rows[i] = (size_t)lua_tonumber(L, -1);
      lua_pop(L, 1);
    }
  }
  return rows;
}

// exchange(group, name, bytes, target, timeout, lengths, decode) returns the list of the strings
// that the members sent to this rank, or nothing if this rank does not receive. `target` is the
// root or the peer. `lengths`, if given, cuts `bytes` into one part for each member. With `decode`,
// the list has decode(address, length) in place of each string that is not empty, which saves a
// copy.
static int exchange(lua_State *L) {
  lua_settop(L, DECODE);
  const char *call = luaL_checkstring(L, NAME);
  bool receiving = strcmp(call, "recv_object") == 0;
  enum call_name name =
      receiving ? CALL_SEND_OBJECT : (enum call_name)luaL_checkoption(L, NAME, NULL, call_names);
  struct group_handle *handle = bind_check_group(L, GROUP, call);
  int target = (int)luaL_optinteger(L, TARGET, 0);
  luaL_argcheck(L, target >= 0 && target < handle->group->size, TARGET, "not a member");
  struct work work;
  work_clear(&work);
  work_begin(L, &work, handle, lua_isnil(L, TIMEOUT) ? 0 : TIMEOUT, call);
  bool is_send = name == CALL_SEND_OBJECT;
  struct request *request = work_add(L, &work, name, is_send ? target : -1, receiving, call);
  if (!is_send) {
    request->call.root = target;
  }
  if (lua_isnil(L, BYTES)) {
    work_run(L, &work);
    return 0;
  }
  struct layout layout = {.dtype = DTYPE_U8, .dimensions = 1};
  const char *bytes = luaL_checklstring(L, BYTES, &layout.shape[0]);
  tensor_wrap(&work.scalar, &work.scalar_storage, &device_cpu, &layout, (void *)bytes);
  int members = request->queue->gate.size;
  request->input = &work.scalar;
  request->device = &device_cpu;
  request->send_rows = lua_isnil(L, LENGTHS) ? NULL : push_rows(L, members, LENGTHS);
  request->receive_rows = push_rows(L, members, 0);
  bool has_output = true;
  if (is_send) {
    has_output = receiving;
  } else if (name == CALL_GATHER_OBJECT) {
    has_output = target == handle->group->rank;
  } else if (name == CALL_BROADCAST_OBJECT) {
    has_output = target != handle->group->rank;
  }
  if (has_output) {
    request->output = bind_push_unallocated(L);
  }
  work_run(L, &work);
  if (!request->output) {
    return 0;
  }
  lua_createtable(L, members, 0);
  size_t offset = 0;
  for (int i = 0; i < members; i++) {
    size_t length = request->receive_rows[i];
    if (length > 0 && !lua_isnil(L, DECODE)) {
      lua_pushvalue(L, DECODE);
      lua_pushlightuserdata(L, request->output->data + offset);
      lua_pushnumber(L, (double)length);
      lua_call(L, 2, 1);
    } else {
      lua_pushlstring(L, length ? request->output->data + offset : "", length);
    }
    lua_rawseti(L, -2, i + 1);
    offset += length;
  }
  tensor_release(request->output);
  return 1;
}

void bind_open_objects(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"exchange", exchange}, {0}});
}
