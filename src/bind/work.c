// Builds the work of a call from Lua, waits for it, and pushes its outcome.
#include "bind/work.h"

#include <stdlib.h>

#include "base/clock.h"
#include "bind/checks.h"
#include "bind/failure.h"
#include "bind/in_flight.h"
#include "bind/instrument.h"
#include "bind/interrupt.h"
#include "bind/options.h"
#include "bind/results.h"
#include "core/engine.h"

#define HANDLER_RAISED "a signal handler raised an error"

static const struct repetition *next_repetition;

void work_repeat_next(const struct repetition *repetition) { next_repetition = repetition; }

void work_begin(lua_State *L, struct work *work, struct group_handle *handle, int timeout,
                const char *call) {
  work->handle = handle;
  work->group = handle->group;
  work->timeout = timeout ? options_timeout(L, timeout, call) : bind_default_timeout();
  work->timeout_pauses = !timeout;
}

int work_check_peer(lua_State *L, const struct work *work, int index, bool receiving,
                    const char *call) {
  const char *name = lua_type(L, index) == LUA_TSTRING ? lua_tostring(L, index) : NULL;
  if (name && strcmp(name, "none") == 0) {
    return WORK_NO_PEER;
  }
  if (name && receiving && strcmp(name, "any") == 0) {
    return GROUP_ANY;
  }
  return (int)bind_check_whole(L, index, 0, (size_t)work->group->size - 1, call,
                               receiving ? "the sender" : "the receiver");
}

void work_read_tag(lua_State *L, struct work *work, int index, const char *call) {
  work->message_tag =
      index ? (uint32_t)bind_check_whole(L, index, 0, INT32_MAX, call, "the tag") : 0;
}

struct request *work_add(lua_State *L, struct work *work, enum call_name name, int peer,
                         bool receiving, const char *call) {
  struct group *group = work->group;
  const struct repetition *repetition = next_repetition;
  next_repetition = NULL;
  bind_check_allowed(L, group, peer, call);
  struct request *request = &work->requests[work->request_count++];
  request_clear(request);
  request->call.name = (uint8_t)name;
  request->group = group;
  request->repetition = repetition;
  request->receiving = receiving;
  request->queue =
      peer == -1 ? &group->collectives : group_channel(group, peer, receiving, work->message_tag);
  request->timeout = work->timeout;
  request->timeout_pauses = work->timeout_pauses;
  if (peer != -1) {
    request->is_from_any = peer == GROUP_ANY;
    request->call.tag = work->message_tag;
    request->call.root = receiving ? group->rank : peer;
    request->call.sender =
        peer == GROUP_ANY ? CALL_ANY_SENDER : (uint32_t)(receiving ? peer : group->rank);
  }
  return request;
}

// Counts a use of the tensor's storage, and returns that storage. Returns NULL if there is none.
static struct storage *retain_storage(const struct tensor *tensor) {
  if (!tensor || !tensor->storage) {
    return NULL;
  }
  tensor->storage->pending_uses++;
  return tensor->storage;
}

void work_retain(struct work *work) {
  work->is_retaining = true;
  work->group->references++;
  memset(work->retained, 0, sizeof work->retained);
  struct storage **next = work->retained;
  for (int i = 0; i < work->request_count; i++) {
    *next++ = retain_storage(work->requests[i].input);
    *next++ = retain_storage(work->requests[i].output);
  }
  if (work->prefix) {
    *next = retain_storage(work->prefix);
  }
}

void work_release(struct work *work) {
  if (work->is_retaining) {
    work->is_retaining = false;
    group_release(work->group);
    for (size_t i = 0; i < LENGTH(work->retained); i++) {
      if (work->retained[i]) {
        work->retained[i]->pending_uses--;
      }
    }
  }
}

// How directly a failure hit its request. Of the two failures of a sendrecv, the one with the lower
// value is reported.
enum indirection { DIRECT, RELAYED_BY_PEER, INTERRUPTED, RELAYED_BY_THIS_RANK };

static enum indirection indirection_of(const struct failure *failure) {
  if (failure->relayed_by == control.self->rank) {
    return RELAYED_BY_THIS_RANK;
  }
  if (failure->kind == FAILURE_INTERRUPTED) {
    return INTERRUPTED;
  }
  return failure->relayed_by >= 0 ? RELAYED_BY_PEER : DIRECT;
}

const struct request *work_failed_request(const struct work *work) {
  const struct request *failed = NULL;
  for (int i = 0; i < work->request_count; i++) {
    const struct request *request = &work->requests[i];
    if (atomic_load(&request->done) && request->failure &&
        (!failed || indirection_of(request->failure) < indirection_of(failed->failure))) {
      failed = request;
    }
  }
  return failed;
}

void work_free_failures(struct work *work) {
  for (int i = 0; i < work->request_count; i++) {
    free(work->requests[i].failure);
    work->requests[i].failure = NULL;
  }
}

// Tells the supervisor which call the script is in, and on which line. It is used for calls that
// are slow or have failed.
static void publish_last_call(lua_State *L, const struct work *work,
                              const struct request *request) {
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

// If the other half of a sendrecv has failed, returns the reason to cancel `request`, and otherwise
// NULL. The peer of `request` may report its failure before we do, so the cancellation passes the
// original failure on to that peer.
static const char *follow_other_half(const struct work *work, struct request *request) {
  const struct request *failed = work->is_cancelled ? NULL : work_failed_request(work);
  request->cause = failed ? failed->failure : NULL;
  return failed ? "the other half of its sendrecv failed" : NULL;
}

struct wait_context {
  lua_State *L;
  struct work *work;
  struct request *request;
  bool published, raised;
  struct work *const *works; // these two are for a wait for any of several
  size_t count;
};

RARE static const char *before_sleep(void *argument) {
  struct wait_context *context = argument;
  if (!context->published) {
    context->published = true;
    publish_last_call(context->L, context->work, context->request);
    atomic_store(&control.self->last_call.waiting_since, clock_now());
    // A blocking call retains its tensors only from here on. Only a signal handler could free them,
    // and none has run yet.
    if (!context->work->is_retaining) {
      work_retain(context->work);
    }
  }
  context->raised = !interrupt_handle(context->L);
  return context->raised ? HANDLER_RAISED : follow_other_half(context->work, context->request);
}

// A signal's handler can run only while the script's thread is outside the library.
static bool prepare_to_block(void *argument) {
  const struct wait_context *context = argument;
  struct last_call *last_call = &control.self->last_call;
  if (!*last_call->location) {
    bind_locate(context->L, last_call->location, sizeof last_call->location);
  }
  return !interrupt_has_handlers();
}

bool work_wait(lua_State *L, struct work *work) {
  static const struct engine_waiter waiter = {before_sleep, prepare_to_block};
  bool raised = false;
  for (int i = 0; i < work->request_count; i++) {
    struct wait_context context = {L, work, &work->requests[i], false, false};
    if (raised) {
      engine_cancel(&work->requests[i], HANDLER_RAISED);
    } else if (i > 0 && work->requests[0].failure && !work->is_cancelled) {
      engine_cancel(&work->requests[i], follow_other_half(work, &work->requests[i]));
    } else {
      engine_wait(&work->requests[i], &waiter, &context);
    }
    if (context.published) {
      atomic_store(&control.self->last_call.waiting_since, 0);
    }
    raised |= context.raised;
  }
  return !raised;
}

bool work_is_decided(const struct work *work) {
  int done = 0;
  for (int i = 0; i < work->request_count; i++) {
    done += atomic_load(&work->requests[i].done);
  }
  return done == work->request_count || work_failed_request(work);
}

static struct request *find_pending(void *argument) {
  struct wait_context *context = argument;
  for (size_t i = 0; i < context->count; i++) {
    if (work_is_decided(context->works[i])) {
      return NULL;
    }
  }
  struct request *first = context->work->requests;
  context->request = atomic_load(&first->done) ? first + context->work->request_count - 1 : first;
  return context->request;
}

bool work_wait_for_any(lua_State *L, struct work *const *works, size_t count, uint64_t deadline) {
  static const struct engine_waiter waiter = {before_sleep};
  struct wait_context context = {.L = L, .work = works[0], .works = works, .count = count};
  engine_wait_for_any(find_pending, &waiter, &context, deadline);
  if (context.published) {
    atomic_store(&control.self->last_call.waiting_since, 0);
    control.self->last_call.inside = false;
  }
  return !context.raised;
}

RARE void work_push_failure(lua_State *L, const struct work *work, const struct request *request) {
  publish_last_call(L, work, request);
  checks_await_after_failure(L);
  bind_push_failure(L, request, work->async ? work->group_name : work->handle->name,
                    control.self->last_call.location);
}

void work_save_origin(lua_State *L, struct work *work) {
  bind_locate(L, work->location, sizeof work->location);
  memcpy(work->group_name, work->handle->name, sizeof work->group_name);
}

void work_record_call(lua_State *L, struct work *work) {
  struct last_call *last_call = &control.self->last_call;
  last_call_begin(last_call, &work->requests[0].call, work->requests[0].receiving);
  int lookups_left = atomic_load_explicit(&last_call->lookups_left, memory_order_relaxed);
  if (instrument_is_on) {
    instrument_before(L, work);
  } else if (lookups_left > 0 && !work->async) {
    atomic_store_explicit(&last_call->lookups_left, lookups_left - 1, memory_order_relaxed);
    bind_locate(L, last_call->location, sizeof last_call->location);
  }
  if (checks_are_behind()) {
    checks_describe_call(L, work);
  }
}

int work_run(lua_State *L, struct work *work) {
  if (work->request_count == 0) {
    return results_push(L, work, work->result, 0);
  }
  work_record_call(L, work);
  if (work->request_count > 1) { // both halves of a sendrecv must advance while we wait for either
    for (int i = 0; i < work->request_count; i++) {
      engine_submit(&work->requests[i], false);
    }
  }
  int group_size = work->group->size;
  bool no_handler_raised = work_wait(L, work);
  const struct request *failed = work_failed_request(work);
  if (instrument_is_on) {
    instrument_after(work, failed ? failed->failure : NULL);
  }
  if (work->requests[0].launch.is_in_flight) {
    in_flight_keep(work->group);
  }
  if (failed && no_handler_raised && (!failed->order || in_flight_await_before_failure(L))) {
    work_push_failure(L, work, failed);
  }
  work_release(work);
  if (failed || !no_handler_raised) {
    work_free_failures(work);
    return lua_error(L);
  }
  control.self->last_call.inside = false;
  return results_push(L, work, work->result, group_size);
}
