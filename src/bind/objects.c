// The calls that move strings of any length, or no data at all: the calls on objects, guards,
// reset and shrink. The Lua modules that make these calls have checked the arguments.
#include "bind/async_work.h"
#include "bind/results.h"
#include "bind/tensor.h"

enum { GROUP = 1, NAME, BYTES, TARGET, TIMEOUT, LENGTHS, DECODE, TAG, FINISH };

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

static void describe_bytes(lua_State *L, struct work *work, struct request *request) {
  struct layout layout = {.dtype = DTYPE_U8, .dimensions = 1};
  const char *bytes = luaL_checklstring(L, BYTES, &layout.shape[0]);
  tensor_wrap(&work->scalar, &work->scalar_storage, &device_cpu, &layout, (void *)bytes);
  enum call_name name = request->call.name;
  int members = name == CALL_SEND_OBJECT ? 2 : work->group->size;
  request->input = &work->scalar;
  request->device = &device_cpu;
  request->send_rows = lua_isnil(L, LENGTHS) ? NULL : push_rows(L, members, LENGTHS);
  request->receive_rows = push_rows(L, members, 0);
  bool has_output = true;
  if (name == CALL_SEND_OBJECT) {
    has_output = request->receiving;
  } else if (name == CALL_GATHER_OBJECT || name == CALL_BROADCAST_OBJECT) {
    has_output = (request->call.root == work->group->rank) == (name == CALL_GATHER_OBJECT);
  }
  if (has_output) {
    request->output = bind_push_unallocated(L);
  }
}

// exchange(group, name, bytes, target, timeout, lengths, decode, tag, finish) returns the list of
// the strings that the members sent to this rank, or nil if this rank does not receive. The sender
// of a receive from any rank comes second. `target` is the root or the peer. `lengths`, if given,
// cuts `bytes` into one part for each member. results_push_objects explains `decode`. With
// `finish`, it returns a work, whose wait gives what that function makes of the results.
static int exchange(lua_State *L) {
  lua_settop(L, FINISH);
  const char *call = luaL_checkstring(L, NAME);
  bool receiving = strcmp(call, "recv_object") == 0;
  enum call_name name =
      receiving ? CALL_SEND_OBJECT : (enum call_name)luaL_checkoption(L, NAME, NULL, call_names);
  struct group_handle *handle = bind_check_group(L, GROUP, call);
  struct work blocking;
  work_clear(&blocking);
  struct work *work = lua_isnil(L, FINISH) ? &blocking : async_work_push(L);
  work_begin(L, work, handle, lua_isnil(L, TIMEOUT) ? 0 : TIMEOUT, call);
  work_read_tag(L, work, lua_isnil(L, TAG) ? 0 : TAG, call);
  work->finish = work->async ? FINISH : 0;
  bool is_send = name == CALL_SEND_OBJECT;
  int size = handle->group->size;
  int target = is_send ? work_check_peer(L, work, TARGET, receiving, call)
                       : (int)luaL_optinteger(L, TARGET, 0);
  luaL_argcheck(L, is_send || (target >= 0 && target < size), TARGET, "not a member");
  struct request *request = NULL;
  if (target != WORK_NO_PEER) {
    request = work_add(L, work, name, is_send ? target : -1, receiving, call);
    request->call.root = is_send ? request->call.root : target;
  }
  if (request && !lua_isnil(L, BYTES)) {
    describe_bytes(L, work, request);
  }
  if (work->async) {
    work->returns_objects = request && request->output;
    return async_work_start(L, work);
  }
  int count = work_run(L, work);
  if (request && request->output) {
    results_push_objects(L, request, size, lua_isnil(L, DECODE) ? 0 : DECODE);
    lua_replace(L, -1 - count);
    tensor_release(request->output);
  }
  return count;
}

void bind_open_objects(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"exchange", exchange}, {0}});
}
