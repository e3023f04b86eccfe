// Keeps the groups that have blocking calls in flight, and waits for those calls.
#include "bind/in_flight.h"

#include <stdlib.h>

#include "base/clock.h"
#include "bind/checks.h"
#include "bind/failure.h"
#include "bind/interrupt.h"
#include "core/engine.h"
#include "core/in_flight.h"

static struct request *awaited;    // while a signal's handler runs in the wait for it
static struct buffer kept;         // of pointers to groups
static uint64_t issued_at_failure; // when the script was last given a failure

static size_t count_kept(void) { return kept.length / sizeof(struct group *); }

static struct group **kept_at(size_t index) { return (struct group **)kept.data + index; }

void in_flight_release_finished(void) {
  for (size_t i = count_kept(); i-- > 0;) {
    struct group *group = *kept_at(i);
    if (atomic_load(&group->orphans) == 0) {
      *kept_at(i) = *kept_at(count_kept() - 1);
      kept.length -= sizeof(struct group *);
      group->is_kept = false;
      group_release(group);
    }
  }
}

void in_flight_keep(struct group *group) {
  if (!group->is_kept) {
    in_flight_release_finished();
    buffer_append(&kept, &group, sizeof(struct group *));
    group->is_kept = true;
    group->references++;
  }
}

struct wait_context {
  lua_State *L;
  struct request *request;
  bool raised;
};

static void publish(lua_State *L, const struct request *request) {
  struct last_call *last_call = &control.self->last_call;
  last_call->call = request->call;
  last_call->receiving = false;
  last_call->inside = true;
  checks_copy_location(L, request->log_location, last_call->location, sizeof last_call->location);
}

static const char *before_sleep(void *argument) {
  struct wait_context *context = argument;
  if (!atomic_load(&control.self->last_call.waiting_since)) {
    publish(context->L, context->request);
    atomic_store(&control.self->last_call.waiting_since, clock_now());
  }
  struct request *outer = awaited;
  awaited = context->request;
  context->raised = !interrupt_handle(context->L);
  awaited = outer;
  return context->raised ? "a signal handler raised an error" : NULL;
}

// Returns false if a signal's handler has raised an error, which is then on the stack.
static bool await_request(lua_State *L, struct request *request) {
  static const struct engine_waiter waiter = {before_sleep};
  struct wait_context context = {L, request};
  engine_wait(request, &waiter, &context);
  atomic_store(&control.self->last_call.waiting_since, 0);
  control.self->last_call.inside = false;
  return !context.raised;
}

static void push_failure(lua_State *L, const struct request *failed) {
  publish(L, failed);
  checks_await_after_failure(L);
  bind_push_failure(L, failed, failed->group->name, control.self->last_call.location);
}

// Returns the earliest call that has failed, or NULL. If a signal handler raises an error, that is
// left on the stack, and `raised` is set.
static struct request *await_orphans(lua_State *L, bool *raised) {
  struct request *failed = NULL;
  *raised = awaited && !await_request(L, awaited);
  for (struct request *request; (request = engine_adopt_in_flight());) {
    *raised |= !await_request(L, request);
    if (request->failure && (!failed || request->order < failed->order)) {
      struct request *later = failed;
      failed = request;
      request = later;
    }
    if (request) {
      in_flight_free(request);
    }
  }
  return failed;
}

static void forget(struct request *failed) {
  if (failed) {
    in_flight_free(failed);
  }
  in_flight_release_finished();
}

void in_flight_note_failure_given(void) { issued_at_failure = request_count_issued(); }

void in_flight_finish(lua_State *L) {
  bool raised = false;
  struct request *failed = count_kept() > 0 ? await_orphans(L, &raised) : NULL;
  if (failed && !raised && failed->order > issued_at_failure) {
    push_failure(L, failed);
    lua_getfield(L, -1, "message");
    (void)fprintf(stderr,
                  "distrun: warning: %s: a queued call has failed, and nothing has read it: %s\n",
                  control.self->last_call.location, lua_tostring(L, -1));
    lua_pop(L, 2);
  }
  forget(failed);
  if (raised) {
    lua_error(L);
  }
}

static void count_use(const struct tensor *tensor, int change) {
  if (tensor && tensor->storage) {
    tensor->storage->pending_uses += change;
  }
}

RARE static bool await_all(lua_State *L) {
  if (awaited && !await_request(L, awaited)) {
    return false;
  }
  if (awaited && awaited->failure) {
    push_failure(L, awaited);
    return false;
  }
  bool raised = false;
  struct request *failed = await_orphans(L, &raised);
  bool has_failed = failed != NULL;
  if (has_failed && !raised) {
    push_failure(L, failed);
  }
  forget(failed);
  return !has_failed && !raised;
}

bool in_flight_await_before_failure(lua_State *L) { return count_kept() == 0 || await_all(L); }

void in_flight_await(lua_State *L, const struct tensor *first, const struct tensor *second) {
  if (count_kept() == 0 && !awaited) {
    return;
  }
  count_use(first, 1);
  count_use(second, 1);
  bool succeeded = await_all(L);
  count_use(first, -1);
  count_use(second, -1);
  if (!succeeded) {
    lua_error(L);
  }
}
