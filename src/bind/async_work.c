// The life of async work. A work is pending from its start until it is completed, which happens
// some time after its requests are done. While it is pending, it retains its group and its tensors,
// and the environment table of its userdata holds the values that were on the stack of its call.
#include "bind/async_work.h"

#include "bind/instrument.h"
#include "core/engine.h"

static int metatable;
// A reference to the table that maps each pending work to its number in the order of issue. That
// table keeps a work alive even if the script drops it.
static int pending;
static size_t pending_count;
static size_t pending_after_sweep; // what the latest async_work_complete_finished left
static double issued;

struct work *async_work_push(lua_State *L) {
  struct work *work = bind_new(L, BIND_WORK, sizeof *work, metatable);
  work->async = true;
  return work;
}

static bool is_done(const struct work *work) {
  return atomic_load(&work->requests[0].done) &&
         atomic_load(&work->requests[work->request_count - 1].done);
}

// Completes the work at `index`, whose requests must be done. Afterwards its environment table
// holds only the outcome: the field `error`, or the results as a list.
static void complete(lua_State *L, int index) {
  struct work *work = lua_touserdata(L, index);
  if (!work->is_retaining) {
    return;
  }
  int top = lua_gettop(L);
  lua_getfenv(L, index);
  lua_rawgeti(L, -1, work->result);
  int result = lua_gettop(L);
  lua_createtable(L, 2, 1);
  int outcome = lua_gettop(L);
  const struct request *failed = work_failed_request(work);
  if (instrument_is_on) {
    instrument_after(work, failed ? failed->failure : NULL);
  }
  if (failed) {
    work_push_failure(L, work, failed);
    lua_setfield(L, outcome, "error");
  } else {
    for (int i = work_push_results(L, work, result, work->group->size); i > 0; i--) {
      lua_rawseti(L, outcome, i);
    }
  }
  lua_setfenv(L, index);
  work_free_failures(work);
  work_release(work);
  lua_rawgeti(L, LUA_REGISTRYINDEX, pending);
  lua_pushvalue(L, index);
  lua_pushnil(L);
  lua_rawset(L, -3);
  pending_count--;
  lua_settop(L, top);
}

RARE void async_work_complete_finished(lua_State *L, const struct group *recovered) {
  lua_rawgeti(L, LUA_REGISTRYINDEX, pending);
  int table = lua_gettop(L);
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
    const struct work *work = lua_touserdata(L, -2);
    if (is_done(work) && (work->group == recovered || !work_failed_request(work))) {
      complete(L, table + 1);
    }
  }
  lua_pop(L, 1);
  pending_after_sweep = pending_count;
}

int async_work_start(lua_State *L, struct work *work) {
  work_record_call(L, work);
  if (pending_count >= 2 * pending_after_sweep + 1024) {
    async_work_complete_finished(L, NULL);
  }
  work_save_origin(L, work);
  memcpy(control.self->last_call.location, work->location, sizeof work->location);
  int top = lua_gettop(L);
  int index = 0;
  lua_createtable(L, top, 0);
  for (int i = 1; i <= top; i++) {
    if (lua_touserdata(L, i) == work) {
      index = i;
    }
    lua_pushvalue(L, i);
    lua_rawseti(L, -2, i);
  }
  lua_setfenv(L, index);
  struct error error;
  if (!engine_start_background(&error)) {
    bind_raise(L, "%s", error.text);
  }
  lua_rawgeti(L, LUA_REGISTRYINDEX, pending);
  lua_pushvalue(L, index);
  lua_pushnumber(L, ++issued);
  lua_rawset(L, -3);
  pending_count++;
  work_retain(work);
  for (int i = 0; i < work->request_count; i++) {
    engine_submit(&work->requests[i], true);
  }
  lua_pushvalue(L, index);
  return 1;
}

static struct work *check_work(lua_State *L, const char *call) {
  struct work *work = bind_test(L, 1, BIND_WORK, sizeof *work);
  if (!work) {
    bind_raise(L, "%s: expected a work as self (use a colon), not %s", call, bind_describe(L, 1));
  }
  return work;
}

static int wait_method(lua_State *L) {
  struct work *work = check_work(L, "wait");
  if (lua_gettop(L) > 1) {
    bind_raise(L, "wait: it takes no arguments; a timeout goes to the call that starts the work");
  }
  if (work->is_retaining) {
    bind_check_allowed(L, NULL, -1, "wait");
    if (!work_wait(L, work)) {
      return lua_error(L);
    }
    control.self->last_call.inside = false;
    complete(L, 1);
  }
  lua_getfenv(L, 1);
  lua_getfield(L, 2, "error");
  if (!lua_isnil(L, -1)) {
    return lua_error(L);
  }
  lua_rawgeti(L, 2, 1);
  if (!work->returns_rows) {
    return 1;
  }
  lua_rawgeti(L, 2, 2);
  return 2;
}

static int done_method(lua_State *L) {
  struct work *work = check_work(L, "done");
  bool done = is_done(work);
  if (done) {
    complete(L, 1);
  }
  lua_pushboolean(L, done);
  return 1;
}

// A pending work is finalised only when the Lua state closes. The state frees the work's tensors
// next, so the requests must be cancelled here.
static int finalise(lua_State *L) {
  struct work *work = lua_touserdata(L, 1);
  for (int i = 0; work->is_retaining && i < work->request_count; i++) {
    engine_cancel(&work->requests[i], "the script ended");
  }
  work_free_failures(work);
  work_release(work);
  return 0;
}

void bind_open_async_work(lua_State *L) {
  lua_newtable(L);
  lua_pushvalue(L, -1);
  lua_setfield(L, -3, "pending_work");
  pending = luaL_ref(L, LUA_REGISTRYINDEX);
  lua_newtable(L);
  luaL_register(L, NULL, (luaL_Reg[]){{"__gc", finalise}, {0}});
  bind_push_section(L, "__index");
  luaL_register(L, NULL, (luaL_Reg[]){{"wait", wait_method}, {"done", done_method}, {0}});
  lua_pop(L, 1);
  lua_pushvalue(L, -1);
  lua_setfield(L, -3, "work_metatable");
  metatable = luaL_ref(L, LUA_REGISTRYINDEX);
}
