// Injects faults into calls, and writes their trace events. distrun.process.fault_injection decides
// which faults are due.
#include "bind/instrument.h"

#include "base/clock.h"
#include "control/trace.h"

bool instrument_is_on;
static bool has_faults;

static void describe(struct trace_event *event, const struct work *work) {
  const struct request *request = &work->requests[0];
  *event = (struct trace_event){.began = work->began,
                                .number = work->ordinal,
                                .call = request->call,
                                .receiving = request->receiving,
                                .async = work->async};
  memcpy(event->group, work->group_name, sizeof event->group);
  memcpy(event->location, work->location, sizeof event->location);
}

RARE void instrument_before(lua_State *L, struct work *work) {
  struct last_call *last_call = &control.self->last_call;
  work->ordinal = last_call->calls;
  work_save_origin(L, work);
  memcpy(last_call->location, work->location, sizeof last_call->location);
  work->corrupts = false;
  if (has_faults) {
    bind_push_function(L, "distrun.process.fault_injection", "before_collective");
    lua_pushnumber(L, (double)work->ordinal);
    lua_call(L, 1, 1);
    work->corrupts = lua_toboolean(L, -1);
    lua_pop(L, 1);
  }
  work->began = clock_now();
  if (trace_is_on() && !work->async) {
    describe(&trace_ring(control.slot)->current, work);
  }
}

// Flips one bit of the result. The bit is in the first element's highest byte, so that no tolerance
// hides the change.
static void corrupt(const struct request *request) {
  const struct tensor *result = request->output;
  if (!result && request->call.name == CALL_BROADCAST) {
    result = request->input;
  }
  // The bytes of objects and guards are left alone, because they are our own encoding and not a
  // numeric result.
  if (request->call.name > CALL_SEND || !result || !result->storage || result->count == 0) {
    return;
  }
  const struct device *device = result->storage->device;
  char *highest = result->data + dtype_size(result->layout.dtype) - 1;
  struct error error;
  char byte;
  if (device->download(&byte, highest, 1, &error)) {
    byte ^= 1;
    device->upload(highest, &byte, 1, &error);
  }
}

RARE void instrument_after(struct work *work, const struct failure *failure) {
  const struct request *last = &work->requests[work->request_count - 1];
  if (work->corrupts && !failure) {
    corrupt(last);
  }
  if (trace_is_on()) {
    struct trace_event event;
    describe(&event, work);
    event.ended = work->async ? size_max(work->requests[0].ended, last->ended) : clock_now();
    text_format(event.failure, sizeof event.failure, "%s",
                failure ? failure_kind_name(failure->kind) : "");
    trace_add(&event);
    if (!work->async) {
      trace_ring(control.slot)->current.ended = event.ended;
    }
  }
}

// instrument(has_faults) turns on faults and tracing as needed, and returns how many calls this
// rank has begun. The rank must have a supervisor.
static int instrument(lua_State *L) {
  has_faults = lua_toboolean(L, 1);
  instrument_is_on = has_faults || trace_is_on();
  lua_pushnumber(L, (double)control.self->last_call.calls);
  return 1;
}

void bind_open_instrument(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"instrument", instrument}, {0}});
}
