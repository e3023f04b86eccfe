// The life of async work. A work is pending from its start until it is completed, which happens
// some time after its requests are done. While it is pending, it retains its group and its tensors,
// and the environment table of its userdata holds the values that were on the stack of its call.
#include "bind/async_work.h"

#include "base/clock.h"
#include "bind/instrument.h"
#include "bind/results.h"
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
  return work->request_count == 0 || (atomic_load(&work->requests[0].done) &&
                                      atomic_load(&work->requests[work->request_count - 1].done));
}

// Pops the results into the table at `outcome`.
static void store_results(lua_State *L, int outcome, int count) {
  lua_pushinteger(L, count);
  lua_setfield(L, outcome, "n");
  for (int i = count; i > 0; i--) {
    lua_rawseti(L, outcome, i);
  }
}

static int load_results(lua_State *L, int outcome) {
  lua_getfield(L, outcome, "n");
  int count = (int)lua_tointeger(L, -1);
  lua_pop(L, 1);
  for (int i = 1; i <= count; i++) {
    lua_rawgeti(L, outcome, i);
  }
  return count;
}

// Completes the work at `index`, whose requests must be done. Afterwards its environment table
// holds only the outcome: the field `error`, or the results as a list with their count `n`.
// The function `finish` may make tensors, and so get here again. So it is only called by `wait`.
static void complete(lua_State *L, int index) {
  struct work *work = lua_touserdata(L, index);
  if (!work->is_retaining) {
    return;
  }
  int top = lua_gettop(L);
  lua_getfenv(L, index);
  lua_rawgeti(L, top + 1, work->result);
  int result = lua_gettop(L);
  lua_createtable(L, 2, 1);
  int outcome = lua_gettop(L);
  const struct request *failed = work_failed_request(work);
  if (instrument_is_on && work->request_count > 0) {
    instrument_after(work, failed ? failed->failure : NULL);
  }
  if (failed) {
    work_push_failure(L, work, failed);
    lua_setfield(L, outcome, "error");
  } else {
    store_results(L, outcome, results_push(L, work, result, work->group->size));
    lua_rawgeti(L, top + 1, work->finish);
    lua_setfield(L, outcome, "finish");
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
  if (work->request_count > 0) {
    work_record_call(L, work);
  }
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
  lua_getfield(L, 2, "finish");
  if (!lua_isnil(L, -1)) {
    lua_call(L, load_results(L, 2), LUA_MULTRET);
    store_results(L, 2, lua_gettop(L) - 3);
    lua_pushnil(L);
    lua_setfield(L, 2, "finish");
  }
  return load_results(L, 2);
}

// A send or a receive is withdrawn. A collective cannot be, so it fails for all members.
static int cancel_method(lua_State *L) {
  struct work *work = check_work(L, "cancel");
  if (lua_gettop(L) > 1) {
    bind_raise(L, "cancel: it takes no arguments");
  }
  bool was_pending = !is_done(work);
  for (int i = 0; was_pending && i < work->request_count; i++) {
    if (call_is_send(&work->requests[i].call)) {
      engine_withdraw(&work->requests[i]);
    } else {
      engine_cancel(&work->requests[i], "its work was cancelled");
    }
  }
  // The half of a sendrecv that has matched must end by itself, and not with the other's failure.
  work->is_cancelled = true;
  if (was_pending && !work_wait(L, work)) {
    return lua_error(L);
  }
  const struct request *failed = was_pending ? work_failed_request(work) : NULL;
  bool is_cancelled = failed && failed->failure->kind == FAILURE_INTERRUPTED &&
                      failure_has(failed->failure, FAILURE_CULPRITS, control.self->rank);
  if (was_pending) {
    complete(L, 1);
    control.self->last_call.inside = false;
  }
  lua_pushboolean(L, is_cancelled);
  return 1;
}

// wait_for_works(list, seconds) returns the index of the first work that is decided, or nothing
// once the seconds have passed. Without `seconds` it waits for ever.
static int wait_for_works(lua_State *L) {
  size_t count = lua_objlen(L, 1);
  uint64_t deadline = lua_isnoneornil(L, 2)
                          ? CLOCK_NEVER
                          : clock_add(clock_now(), clock_from_seconds(luaL_checknumber(L, 2)));
  struct work **works = (struct work **)lua_newuserdata(L, count * sizeof(struct work *));
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, 1, (int)i + 1);
    works[i] = bind_test(L, -1, BIND_WORK, sizeof **works);
    luaL_argcheck(L, works[i], 1, "not a list of works");
    lua_pop(L, 1);
  }
  bind_check_allowed(L, NULL, -1, "wait_any");
  if (count > 0 && !work_wait_for_any(L, works, count, deadline)) {
    return lua_error(L);
  }
  for (size_t i = 0; i < count; i++) {
    if (work_is_decided(works[i])) {
      lua_pushnumber(L, (double)i + 1);
      return 1;
    }
  }
  return 0;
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
  luaL_register(L, NULL, (luaL_Reg[]){{"wait_for_works", wait_for_works}, {0}});
  lua_newtable(L);
  lua_pushvalue(L, -1);
  lua_setfield(L, -3, "pending_work");
  pending = luaL_ref(L, LUA_REGISTRYINDEX);
  lua_newtable(L);
  luaL_register(L, NULL, (luaL_Reg[]){{"__gc", finalise}, {0}});
  bind_push_section(L, "__index");
  luaL_register(
      L, NULL,
      (luaL_Reg[]){{"wait", wait_method}, {"done", done_method}, {"cancel", cancel_method}, {0}});
  lua_pop(L, 1);
  lua_pushvalue(L, -1);
  lua_setfield(L, -3, "work_metatable");
  metatable = luaL_ref(L, LUA_REGISTRYINDEX);
}
