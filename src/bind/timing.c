// The timing loop of distrun.bench.
#include "base/clock.h"
#include "bind/fast_path.h"
#include "bind/tensor.h"
#include "bind/work.h"
#include "control/backoff.h"
#include "device/streams.h"

// At most this many calls are sampled. If there are more calls, the samples are evenly spaced among
// them.
#define SAMPLE_LIMIT 20000

enum { SETTINGS = 1, FUNCTION };

struct loop {
  lua_State *L;
  int arguments;
  // Each call first tries `fast_path`, if that is not NULL, with the four arguments after it.
  fast_path_function *fast_path;
  const void *group, *data, *out;
  int op_or_root;
  struct tensor *rewritten; // gets a copy of `pristine` before each call, outside the measured time
  const struct tensor *pristine;
  bool uses_device_timer; // the device's events time the call, and not the CPU's clock
  bool synchronizes;
  // These views of larger tensors move on by `stride` bytes after each call, through `positions`.
  struct tensor *input, *output;
  char *input_start, *output_start;
  size_t stride, positions;
};

// Returns a userdata of the settings, or NULL. The settings table keeps that userdata alive.
static void *read_pointer(lua_State *L, const char *key) {
  lua_getfield(L, SETTINGS, key);
  void *pointer = lua_touserdata(L, -1);
  lua_pop(L, 1);
  return pointer;
}

// Returns a number of the settings. A boolean or nil is read as 1 or 0.
static double read_number(lua_State *L, const char *key) {
  lua_getfield(L, SETTINGS, key);
  double number = lua_isnumber(L, -1) ? lua_tonumber(L, -1) : lua_toboolean(L, -1);
  lua_pop(L, 1);
  return number;
}

// Returns the start of a view, behind whose end its storage must have `bytes` more.
static char *check_room(lua_State *L, const struct tensor *view, size_t bytes) {
  const struct allocation *whole = view && view->storage ? &view->storage->allocation : NULL;
  if (!whole || (size_t)(view->data - whole->data) + tensor_bytes(view) + bytes > whole->bytes) {
    bind_raise(L, "bench: the buffers have no room to rotate");
  }
  return view->data;
}

static void move_views(const struct loop *loop, size_t call_number) {
  if (loop->positions > 1) {
    loop->input->data = loop->input_start + loop->stride * (call_number % loop->positions);
    loop->output->data = loop->output_start + loop->stride * (call_number % loop->positions);
  }
}

static struct loop read_loop(lua_State *L) {
  struct loop loop = {.L = L,
                      .arguments = lua_gettop(L) - FUNCTION,
                      .group = read_pointer(L, "group"),
                      .data = read_pointer(L, "data"),
                      .out = read_pointer(L, "out"),
                      .op_or_root = (int)read_number(L, "op_or_root"),
                      .synchronizes = read_number(L, "synchronizes") != 0};
  lua_getfield(L, SETTINGS, "fast_path");
  loop.fast_path = lua_isstring(L, -1) ? fast_path_find(lua_tostring(L, -1)) : NULL;
  lua_getfield(L, SETTINGS, "data");
  struct tensor *data = bind_test_tensor(L, -1);
  lua_getfield(L, SETTINGS, "pristine");
  loop.pristine = bind_test_tensor(L, -1);
  loop.rewritten = loop.pristine ? data : NULL;
  const struct accelerator *accelerator = data ? data->storage->device->accelerator : NULL;
  loop.uses_device_timer =
      read_number(L, "on_device") != 0 && accelerator && !accelerator->is_staged;
  lua_getfield(L, SETTINGS, "out");
  loop.positions = size_max((size_t)read_number(L, "positions"), 1);
  if (loop.positions > 1) {
    loop.input = data;
    loop.output = bind_test_tensor(L, -1);
    loop.stride = (size_t)read_number(L, "stride");
    loop.input_start = check_room(L, loop.input, loop.stride * (loop.positions - 1));
    loop.output_start = check_room(L, loop.output, loop.stride * (loop.positions - 1));
  }
  lua_pop(L, 4);
  return loop;
}

static void call(const struct loop *loop) {
  if (loop->fast_path &&
      loop->fast_path(loop->group, loop->data, loop->out, loop->op_or_root) >= 0) {
    return;
  }
  for (int i = 0; i <= loop->arguments; i++) {
    lua_pushvalue(loop->L, FUNCTION + i);
  }
  lua_call(loop->L, loop->arguments, 0);
  if (loop->synchronizes) {
    bind_synchronize(loop->L, "bench");
  }
}

// Returns the seconds that the device takes for `repeats` runs of the call. The runs pass the gate
// together, as one call.
static double call_on_device(const struct loop *loop, size_t repeats) {
  static struct repetition repetition;
  repetition = (struct repetition){repeats, loop->stride, loop->positions};
  work_repeat_next(&repetition);
  call(loop);
  struct error error;
  double seconds = 0;
  if (!streams_read_timer(&seconds, &error)) {
    bind_raise(loop->L, "bench: %s", error.text);
  }
  return seconds;
}

static double seconds_since(uint64_t start) { return (double)(clock_now() - start) / 1e9; }

static double run_batch(const struct loop *loop, size_t calls) {
  if (loop->uses_device_timer) {
    return call_on_device(loop, calls);
  }
  uint64_t start = clock_now();
  for (size_t i = 0; i < calls; i++) {
    move_views(loop, i);
    call(loop);
  }
  return seconds_since(start);
}

// Times each call separately, and stores every `stride`-th time in `samples`. Returns the sum of
// the times. Adds to `on_host` the sum as the CPU's clock measures it.
static double run_sampled(const struct loop *loop, size_t calls, double *samples, size_t stride,
                          double *on_host) {
  double total = 0;
  for (size_t i = 0; i < calls; i++) {
    struct error error;
    move_views(loop, i);
    if (loop->rewritten) {
      if (!tensor_copy(loop->rewritten, loop->pristine, &error)) {
        bind_raise(loop->L, "bench: %s", error.text);
      }
      bind_synchronize(loop->L, "bench");
    }
    uint64_t start = clock_now();
    double on_device = 0;
    if (loop->uses_device_timer) {
      on_device = call_on_device(loop, 1);
    } else {
      call(loop);
    }
    double by_clock = seconds_since(start);
    *on_host += by_clock;
    double seconds = loop->uses_device_timer ? on_device : by_clock;
    total += seconds;
    if (i % stride == 0) {
      samples[i / stride] = seconds;
    }
  }
  return total;
}

// time_calls(settings, function, ...) calls the function repeatedly, and returns a distrun.Timing.
static int time_calls(lua_State *L) {
  luaL_checktype(L, SETTINGS, LUA_TTABLE);
  luaL_checkany(L, FUNCTION);
  struct loop loop = read_loop(L);
  size_t calls = (size_t)read_number(L, "calls");
  size_t stride = size_max(1, (calls + SAMPLE_LIMIT - 1) / SAMPLE_LIMIT);
  bool is_sampled = read_number(L, "sampled") != 0;
  size_t sample_bytes = is_sampled ? (calls + stride - 1) / stride * sizeof(double) : 0;
  double *samples = lua_newuserdata(L, sample_bytes);
  luaL_checkstack(L, loop.arguments + 1, NULL);
  uint64_t waited_before = backoff_waited;
  uint64_t start = clock_now();
  double on_host = 0;
  double seconds =
      is_sampled ? run_sampled(&loop, calls, samples, stride, &on_host) : run_batch(&loop, calls);
  double elapsed = seconds_since(start);
  move_views(&loop, 0);
  lua_newtable(L);
  bind_set_number(L, "seconds", seconds);
  lua_pushboolean(L, loop.uses_device_timer);
  lua_setfield(L, -2, "is_on_device");
  bind_set_number(L, "on_host", on_host);
  bind_set_number(L, "elapsed", elapsed);
  bind_set_number(L, "waited", (double)(backoff_waited - waited_before) / 1e9);
  lua_pushlstring(L, (const char *)samples, sample_bytes);
  lua_setfield(L, -2, "samples");
  return 1;
}

// count_differences(actual, expected, rtol) returns how many elements differ. The two tensors must
// have the same count, dtype and device.
static int count_differences(lua_State *L) {
  struct tensor *actual = bind_check_tensor(L, 1, "bench", "the result");
  const struct tensor *expected = bind_check_tensor(L, 2, "bench", "the reference");
  luaL_argcheck(L,
                actual->count == expected->count &&
                    actual->layout.dtype == expected->layout.dtype &&
                    actual->storage->device == expected->storage->device,
                2, "not alike");
  struct computation comparison = {.kind = COMPUTE_COMPARE, .rtol = luaL_checknumber(L, 3)};
  lua_pushnumber(L, (double)bind_compute(L, actual, expected, comparison, "bench").bits);
  return 1;
}

void bind_open_timing(lua_State *L) {
  luaL_register(
      L, NULL,
      (luaL_Reg[]){{"time_calls", time_calls}, {"count_differences", count_differences}, {0}});
}
