// Defines the ids of the call log, and waits for the checker.
#include "bind/checks.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "bind/interrupt.h"
#include "bind/link.h"
#include "control/call_log.h"
#include "control/rank_runs.h"

// A call that has failed waits no longer than this for a checker that is silent.
#define FAILURE_TIMEOUT (2 * CLOCK_SECOND)

static const struct control_block *logged_world; // the world in which we have opened our log
static int location_ids;                         // a reference to the table of them, by their text
static uint64_t last_request, written_at_failure;

static void tell_supervisor(lua_State *L, const union message *message) {
  bind_push_function(L, "distrun.process.supervisor_link", "get");
  lua_call(L, 0, 1);
  struct link_handle *link = bind_test(L, -1, BIND_LINK, sizeof *link);
  if (link) {
    (void)bind_link_send(link, message);
  }
  lua_pop(L, 1);
}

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
  tell_supervisor(L, MESSAGE(log_opened));
}

static uint32_t define_stream(lua_State *L, const struct work *work) {
  const struct group *group = work->group;
  uint32_t id = new_id(L);
  struct buffer runs = {0};
  for (int member = 0; member < group->size; member++) {
    rank_runs_append(&runs, group->world_ranks[member]);
  }
  tell_supervisor(L, MESSAGE(log_stream, .id = id,
                             .identity = field_of(&group->key, sizeof group->key),
                             .member = group->rank, .group = field_of_text(work->handle->name),
                             .member_runs = field_of_buffer(&runs),
                             .flags = STREAM_IS_COMPARED | STREAM_IS_LUA));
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
    tell_supervisor(L, MESSAGE(log_location, .id = id, .text = field_of_text(location)));
  }
  lua_pop(L, 2);
  return id;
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

// Returns false at the deadline.
static bool await_checker(lua_State *L, bool awaits_members, uint64_t deadline) {
  uint64_t request = ++last_request;
  tell_supervisor(L, MESSAGE(await_checks, .rank = control.self->rank,
                             .request_id = (long long)request, .awaits_members = awaits_members));
  for (;;) {
    uint32_t generation = control_prepare_sleep();
    uint64_t answered = atomic_load(&control.self->checked_request);
    if (answered == CONTROL_CALLS_DIFFER) {
      await_end();
    }
    if (answered >= request || clock_now() >= deadline ||
        atomic_load(&control.shared->has_lost_hub)) {
      return answered >= request;
    }
    if (awaits_members && !interrupt_handle(L)) {
      lua_error(L);
    }
    control_sleep(generation, deadline);
  }
}

// One wait is enough for all the failures that have happened by then.
RARE void checks_await_after_failure(lua_State *L) {
  if (logged_world == control.shared &&
      written_at_failure != atomic_load(&call_log_of(control.slot)->written)) {
    written_at_failure = atomic_load(&call_log_of(control.slot)->written);
    (void)await_checker(L, false, clock_now() + FAILURE_TIMEOUT);
  }
}

// await_checks() gives true once all calls so far have been compared, and false after the timeout.
static int await_checks(lua_State *L) {
  lua_pushboolean(L, !checks_are_behind() ||
                         await_checker(L, true, clock_add(clock_now(), bind_default_timeout())));
  return 1;
}

void bind_open_checks(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"await_checks", await_checks}, {0}});
}
