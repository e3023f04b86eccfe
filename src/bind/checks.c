// Defines the ids of the call log, and waits for the checker.
#include "bind/checks.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "bind/in_flight.h"
#include "bind/interrupt.h"
#include "bind/supervisor_link.h"
#include "control/call_log.h"
#include "control/rank_runs.h"
#include "core/engine.h"

// A call that has failed waits no longer than this for a checker that is silent.
#define FAILURE_TIMEOUT (2 * CLOCK_SECOND)

static const struct control_block *logged_world; // the world in which we have opened our log
static int location_ids;                         // a reference to their table, by text and by id
static uint64_t last_request, written_at_failure;

static uint32_t new_id(lua_State *L) {
  _Atomic uint64_t *last_id = &call_log_of(control.slot)->last_id;
  if (atomic_load(last_id) + 1 == CALL_LOG_ID_LIMIT) {
    bind_raise(L, "with checks behind, a rank can have used at most %d groups and source lines",
               CALL_LOG_ID_LIMIT - 1);
  }
  return (uint32_t)atomic_fetch_add(last_id, 1) + 1;
}

static void open_log(lua_State *L) {
  logged_world = control.shared;
  written_at_failure = 0;
  lua_newtable(L);
  location_ids = luaL_ref(L, LUA_REGISTRYINDEX);
  supervisor_link_send(MESSAGE(log_opened));
}

static uint32_t define_stream(lua_State *L, const struct work *work) {
  const struct group *group = work->group;
  uint32_t id = new_id(L);
  struct buffer runs = {0};
  for (int member = 0; member < group->size; member++) {
    rank_runs_append(&runs, group->world_ranks[member]);
  }
  supervisor_link_send(
      MESSAGE(log_stream, .id = id, .identity = field_of(&group->key, sizeof group->key),
              .member = group->rank, .group = field_of_text(work->handle->name),
              .member_runs = field_of_buffer(&runs), .flags = STREAM_IS_COMPARED | STREAM_IS_LUA));
  buffer_free(&runs);
  return id;
}

static uint32_t find_location(lua_State *L, const char *location) {
  lua_rawgeti(L, LUA_REGISTRYINDEX, location_ids);
  lua_getfield(L, -1, location);
  uint32_t id = (uint32_t)lua_tointeger(L, -1);
  if (!id) {
    id = new_id(L);
    lua_pushinteger(L, id);
    lua_setfield(L, -3, location);
    lua_pushstring(L, location);
    lua_rawseti(L, -3, (int)id);
    supervisor_link_send(MESSAGE(log_location, .id = id, .text = field_of_text(location)));
  }
  lua_pop(L, 2);
  return id;
}

void checks_copy_location(lua_State *L, uint32_t id, char *location, size_t capacity) {
  lua_rawgeti(L, LUA_REGISTRYINDEX, location_ids);
  lua_rawgeti(L, -1, (int)id);
  text_format(location, capacity, "%s", luaL_optstring(L, -1, ""));
  lua_pop(L, 2);
}

void checks_describe_call(lua_State *L, struct work *work) {
  struct request *request = &work->requests[0];
  struct gate *gate = &request->queue->gate;
  bool may_use_library = gate->is_multi_node || work->group->backend != &backend_shm;
  if (!may_use_library || gate->is_channel || gate->size == 1 ||
      request->call.name == CALL_SHRINK) {
    return;
  }
  if (logged_world != control.shared) {
    open_log(L);
  }
  struct error error;
  if (request_is_on_stream(request) &&
      !engine_start_background(&error)) { // It watches calls in flight.
    bind_raise(L, "%s", error.text);
  }
  if (!gate->log_stream) {
    gate->log_stream = define_stream(L, work);
  }
  char *location = control.self->last_call.location;
  if (!*location) {
    bind_locate(L, location, sizeof control.self->last_call.location);
  }
  request->log_location = find_location(L, location);
}

// The checker has told the owner of the mismatch, and is ending the job. The script must not go on.
static _Noreturn void await_end(void) {
  (void)fflush(stdout);
  while (interrupt_take() != SIGTERM) { // Only a script's handler keeps that from ending us.
    interrupt_poll(NULL, 0, CLOCK_NEVER);
  }
  _exit(128 + SIGTERM);
}

// Returns false if there is no answer by the deadline, or can be none.
static bool await_checker(lua_State *L, bool awaits_members, uint64_t deadline) {
  uint64_t request = ++last_request;
  uint64_t timeout = bind_default_timeout();
  supervisor_link_send(
      MESSAGE(await_checks, .rank = control.self->rank, .request_id = (long long)request,
              .awaits_members = awaits_members,
              .timeout_ns = timeout == CLOCK_NEVER ? MESSAGE_NONE : (long long)timeout));
  for (;;) {
    uint32_t generation = control_prepare_sleep();
    uint64_t answered = atomic_load(&control.self->checked_request);
    if (answered >= request || clock_now() >= deadline ||
        atomic_load(&control.shared->has_lost_hub)) {
      return answered >= request;
    }
    if (awaits_members && !interrupt_handle(L)) {
      lua_error(L);
    }
    control_sleep(generation, size_min(deadline, clock_now() + FAILURE_TIMEOUT));
  }
}

static bool do_calls_differ(void) {
  return atomic_load(&control.self->checked_request) == CONTROL_CALLS_DIFFER;
}

// One wait is enough for all the failures that have happened by then.
RARE void checks_await_after_failure(lua_State *L) {
  if (logged_world == control.shared &&
      written_at_failure != atomic_load(&call_log_of(control.slot)->written)) {
    written_at_failure = atomic_load(&call_log_of(control.slot)->written);
    (void)await_checker(L, false, clock_now() + FAILURE_TIMEOUT);
    if (do_calls_differ()) {
      await_end();
    }
  }
}

// await_checks(is_in_handler) gives true once all calls so far have been compared. A signal's
// handler may be all that other ranks are waiting for, so it waits for no rank, and for no further
// signal.
static int await_checks(lua_State *L) {
  bool is_in_handler = lua_toboolean(L, 1);
  in_flight_await(L, NULL, NULL);
  bool is_compared = !checks_are_behind() || await_checker(L, !is_in_handler, CLOCK_NEVER);
  if (checks_are_behind() && do_calls_differ()) {
    if (is_in_handler) {
      (void)raise(SIGTERM);
    }
    await_end();
  }
  lua_pushboolean(L, is_compared);
  return 1;
}

static int await_in_flight(lua_State *L) {
  in_flight_await(L, NULL, NULL);
  return 0;
}

void bind_open_checks(lua_State *L) {
  luaL_register(
      L, NULL,
      (luaL_Reg[]){{"await_checks", await_checks}, {"await_in_flight", await_in_flight}, {0}});
}
