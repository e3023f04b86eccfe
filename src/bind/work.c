// Running a call from Lua, and waiting for it.
#include "bind/work.h"

#include <stdlib.h>

#include "base/clock.h"
#include "bind/instrument.h"
#include "bind/interrupt.h"
#include "bind/options.h"
#include "core/engine.h"

#define HANDLER_RAISED "a signal handler raised an error"

static int metatable;
// Async work that holds its tensors, mapped to its number in the order of issue. It keeps them
// alive even if the script drops the work.
static int pending;
static size_t pending_count, pending_after_forgetting;
static double issued;
static size_t next_repeats;

void work_repeat_next(size_t repeats) { next_repeats = repeats; }

struct work *work_begin(lua_State *L, struct work *blocking, struct group_handle *handle, int async,
                        int timeout, const char *call) {
  if (async && !lua_isboolean(L, async)) {
    bind_raise(L, "%s: async must be true or false, not %s", call, bind_describe(L, async));
  }
  struct work *work = blocking;
  if (async && lua_toboolean(L, async)) {
    work = bind_new(L, BIND_WORK, sizeof *work, metatable);
    work->async = true;
  } else {
    memset(work, 0, offsetof(struct work, group));
  }
  work->handle = handle;
  work->group = handle->group;
  work->timeout = timeout ? options_timeout(L, timeout, call) : bind_default_timeout();
  work->timeout_pauses = !timeout;
  return work;
}

struct request *work_add(lua_State *L, struct work *work, enum call_name name, int peer,
                         bool receiving, const char *call) {
  struct group *group = work->group;
  size_t repeats = next_repeats;
  next_repeats = 0;
  bind_check_allowed(L, group, peer, call);
  struct request *request = &work->requests[work->request_count++];
  request_clear(request);
  request->call.name = (uint8_t)name;
  request->group = group;
  request->repeats = repeats;
  request->receiving = receiving;
  request->queue = peer < 0 ? &group->collectives : group_channel(group, peer, receiving);
  request->timeout = work->timeout;
  request->timeout_pauses = work->timeout_pauses;
  if (peer >= 0) {
    request->call.root = receiving ? group->rank : peer;
    request->call.sender = (uint64_t)(receiving ? peer : group->rank);
  }
  return request;
}

static void hold(struct work *work) {
  work->holding = true;
  work->group->references++;
  for (size_t i = 0; i < LENGTH(work->held); i++) {
    const struct request *request = &work->requests[i / 2];
    const struct tensor *tensor = (int)i / 2 >= work->request_count ? NULL
                                  : i % 2                           ? request->output
                                                                    : request->input;
    work->held[i] = tensor ? tensor->storage : NULL;
    if (work->held[i]) {
      work->held[i]->pending_uses++;
    }
  }
}

static void let_go(struct work *work) {
  if (work->holding) {
    work->holding = false;
    group_release(work->group);
    for (size_t i = 0; i < LENGTH(work->held); i++) {
      if (work->held[i]) {
        work->held[i]->pending_uses--;
      }
    }
  }
}

static bool is_done(const struct work *work) {
  return atomic_load(&work->requests[0].done) &&
         atomic_load(&work->requests[work->request_count - 1].done);
}

// 0 for a failure of the call itself, and most for one that we have caused.
static int indirection(const struct failure *failure) {
  return failure->relayed_by == control.self->rank ? 3
         : failure->kind == FAILURE_INTERRUPTED    ? 2
                                                   : failure->relayed_by >= 0;
}

// Of a sendrecv's two failures, the one that made us cancel the other half.
static const struct request *failed_request(const struct work *work) {
  const struct request *failed = NULL;
  for (int i = 0; i < work->request_count; i++) {
    const struct request *request = &work->requests[i];
    if (atomic_load(&request->done) && request->failure &&
        (!failed || indirection(request->failure) < indirection(failed->failure))) {
      failed = request;
    }
  }
  return failed;
}

static void free_failures(struct work *work) {
  for (int i = 0; i < work->request_count; i++) {
    free(work->requests[i].failure);
    work->requests[i].failure = NULL;
  }
}

// Tells the supervisor where the script is, in a call that is slow or has failed.
static void publish_place(lua_State *L, const struct work *work, const struct request *request) {
  struct last_call *last_call = &control.self->last_call;
  last_call->call = request->call;
  last_call->receiving = request->receiving;
  if (work->async) {
    memcpy(last_call->location, work->location, sizeof last_call->location);
  } else {
    bind_locate(L, last_call->location, sizeof last_call->location);
  }
  last_call->inside = true;
}

// If a half of the work has failed, gives the reason to cancel `request`. Its peer may report
// first, so it is told the cause.
static const char *follow_other_half(const struct work *work, struct request *request) {
  const struct request *failed = failed_request(work);
  request->cause = failed ? failed->failure : NULL;
  return failed ? "the other half of its sendrecv failed" : NULL;
}

struct wait_context {
  lua_State *L;
  struct work *work;
  struct request *request;
  bool published, raised;
};

RARE static const char *attend(void *argument) {
  struct wait_context *context = argument;
  if (!context->published) {
    context->published = true;
    publish_place(context->L, context->work, context->request);
    atomic_store(&control.self->last_call.waiting_since, clock_now());
    if (!context->work->holding) { // only a signal handler can free what a blocking call uses
      hold(context->work);
    }
  }
  context->raised = !interrupt_handle(context->L);
  return context->raised ? HANDLER_RAISED : follow_other_half(context->work, context->request);
}

// Returns false, with the error on the stack, if a signal handler raised. The work is done anyway.
static bool wait_for(lua_State *L, struct work *work) {
  bool raised = false;
  for (int i = 0; i < work->request_count; i++) {
    struct wait_context context = {L, work, &work->requests[i], false, false};
    if (raised) {
      engine_cancel(&work->requests[i], HANDLER_RAISED);
    } else if (i > 0 && work->requests[0].failure) {
      engine_cancel(&work->requests[i], follow_other_half(work, &work->requests[i]));
    } else {
      engine_wait(&work->requests[i], attend, &context);
    }
    if (context.published) {
      atomic_store(&control.self->last_call.waiting_since, 0);
    }
    raised |= context.raised;
  }
  return !raised;
}

static void set_ranks(lua_State *L, const char *key, const struct failure *failure,
                      enum failure_set set) {
  lua_newtable(L);
  for (int rank = 0, count = 0; rank < failure->world_size; rank++) {
    if (failure_has(failure, set, rank)) {
      lua_pushinteger(L, rank);
      lua_rawseti(L, -2, ++count);
    }
  }
  lua_setfield(L, -2, key);
}

// Pushes the error value for a failed request, which distrun.failure words from the facts.
RARE static void push_failure(lua_State *L, const struct work *work,
                              const struct request *request) {
  const struct failure *failure = request->failure;
  const struct group *group = work->group;
  publish_place(L, work, request);
  bind_push_function(L, "distrun.util.failure", "from_facts");
  lua_newtable(L);
  bind_set_text(L, "kind", failure_kind_name(failure->kind));
  bind_set_text(L, "detail", failure->detail.text);
  bind_set_text(L, "group", work->async ? work->group_name : work->handle->name);
  // It may be an earlier call that failed, and left the group refusing this one.
  bool on_channel = call_is_send(&failure->call);
  bind_set_text(
      L, "call",
      call_describe(on_channel ? &request->call : &failure->call, on_channel && request->receiving)
          .text);
  bind_set_text(L, "location", control.self->last_call.location);
  bind_set_number(L, "seconds", failure->seconds);
  if (!on_channel) {
    bind_set_number(L, "sequence", (double)failure->sequence);
  }
  if (failure->relayed_by >= 0) {
    bind_set_number(L, "relayed_by", failure->relayed_by);
  }
  set_ranks(L, "ranks", failure, FAILURE_CULPRITS);
  set_ranks(L, "origins", failure, FAILURE_ORIGINS);
  lua_newtable(L);
  for (int i = 0; failure->has_calls && i < failure->members; i++) {
    const struct call *call = &failure->calls[i];
    bool is_send = call_is_send(call);
    lua_pushstring(L, call_describe(call, is_send && i == 1).text);
    lua_rawseti(L, -2, group->world_ranks[!is_send ? i : i == 1 ? call->root : (int)call->sender]);
  }
  lua_setfield(L, -2, "calls");
  lua_call(L, 1, 1);
}

// Pushes the results of work that has succeeded. `result` is where its tensor is.
static int push_results(lua_State *L, const struct work *work, int result, int group_size) {
  if (work->returns_number) {
    bind_push_scalar(L, scalar_real(work->number));
  } else if (result) {
    lua_pushvalue(L, result);
  } else {
    lua_pushnil(L);
  }
  if (!work->returns_rows) {
    return 1;
  }
  const struct request *request = &work->requests[0];
  lua_createtable(L, group_size, 0);
  for (int i = 0; i < group_size; i++) {
    size_t rows = request->receive_rows ? request->receive_rows[i] : work->equal_rows;
    lua_pushnumber(L, (double)rows);
    lua_rawseti(L, -2, i + 1);
  }
  return 2;
}

// Settles the finished async work at `index`. Its environment table then holds the outcome, as
// `error` or as the list `results`.
static void settle(lua_State *L, int index) {
  struct work *work = lua_touserdata(L, index);
  if (!work->holding) {
    return;
  }
  int top = lua_gettop(L);
  lua_getfenv(L, index);
  lua_rawgeti(L, top + 1, work->result);
  lua_createtable(L, 2, 1);
  const struct request *failed = failed_request(work);
  if (instrument_is_on) {
    instrument_after(work, failed ? failed->failure : NULL);
  }
  if (failed) {
    push_failure(L, work, failed);
    lua_setfield(L, top + 3, "error");
  }
  for (int i = failed ? 0 : push_results(L, work, top + 2, work->group->size); i > 0; i--) {
    lua_rawseti(L, top + 3, i);
  }
  lua_setfenv(L, index);
  free_failures(work);
  let_go(work);
  lua_rawgeti(L, LUA_REGISTRYINDEX, pending);
  lua_pushvalue(L, index);
  lua_pushnil(L);
  lua_rawset(L, -3);
  pending_count--;
  lua_settop(L, top);
}

RARE void work_forget_finished(lua_State *L, const struct group *recovered) {
  lua_rawgeti(L, LUA_REGISTRYINDEX, pending);
  int table = lua_gettop(L);
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
    const struct work *work = lua_touserdata(L, -2);
    if (is_done(work) && (work->group == recovered || !failed_request(work))) {
      settle(L, table + 1);
    }
  }
  lua_pop(L, 1);
  pending_after_forgetting = pending_count;
}

void work_note_origin(lua_State *L, struct work *work) {
  bind_locate(L, work->location, sizeof work->location);
  memcpy(work->group_name, work->handle->name, sizeof work->group_name);
}

static int start_async(lua_State *L, struct work *work) {
  if (pending_count >= 2 * pending_after_forgetting + 1024) {
    work_forget_finished(L, NULL);
  }
  work_note_origin(L, work);
  memcpy(control.self->last_call.location, work->location, sizeof work->location);
  int top = lua_gettop(L);
  int index = 0;
  lua_createtable(L, top, 0); // everything that the requests point to is on the stack
  for (int i = 1; i <= top; i++) {
    index = lua_touserdata(L, i) == work ? i : index;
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
  hold(work);
  for (int i = 0; i < work->request_count; i++) {
    engine_submit(&work->requests[i], true);
  }
  lua_pushvalue(L, index);
  return 1;
}

int work_run(lua_State *L, struct work *work) {
  struct last_call *last_call = &control.self->last_call;
  last_call_begin(last_call, &work->requests[0].call, work->requests[0].receiving);
  int lookups_left = atomic_load_explicit(&last_call->lookups_left, memory_order_relaxed);
  if (instrument_is_on) {
    instrument_before(L, work);
  } else if (lookups_left > 0 && !work->async) {
    atomic_store_explicit(&last_call->lookups_left, lookups_left - 1, memory_order_relaxed);
    bind_locate(L, last_call->location, sizeof last_call->location);
  }
  if (work->async) {
    return start_async(L, work);
  }
  for (int i = 0; work->request_count > 1 && i < work->request_count; i++) {
    engine_submit(&work->requests[i], false);
  }
  int group_size = work->group->size;
  bool undisturbed = wait_for(L, work);
  const struct request *failed = failed_request(work);
  if (instrument_is_on) {
    instrument_after(work, failed ? failed->failure : NULL);
  }
  if (failed && undisturbed) {
    push_failure(L, work, failed);
  }
  let_go(work);
  if (failed || !undisturbed) {
    free_failures(work);
    return lua_error(L);
  }
  last_call->inside = false;
  return push_results(L, work, work->result, group_size);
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
  if (work->holding) {
    bind_check_allowed(L, NULL, -1, "wait");
    if (!wait_for(L, work)) {
      return lua_error(L);
    }
    control.self->last_call.inside = false;
    settle(L, 1);
  }
  lua_getfenv(L, 1);
  lua_getfield(L, 2, "error");
  if (!lua_isnil(L, -1)) {
    return lua_error(L);
  }
  lua_rawgeti(L, 2, 1);
  lua_rawgeti(L, 2, 2);
  lua_pop(L, !work->returns_rows);
  return 1 + work->returns_rows;
}

static int done_method(lua_State *L) {
  struct work *work = check_work(L, "done");
  bool done = is_done(work);
  if (done) {
    settle(L, 1);
  }
  lua_pushboolean(L, done);
  return 1;
}

// Only a closing state finalises work that is pending, and it frees the tensors next.
static int finalise(lua_State *L) {
  struct work *work = lua_touserdata(L, 1);
  for (int i = 0; work->holding && i < work->request_count; i++) {
    engine_cancel(&work->requests[i], "the script ended");
  }
  free_failures(work);
  let_go(work);
  return 0;
}

void bind_open_work(lua_State *L) {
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
