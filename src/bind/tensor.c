// Tensors as Lua values: making and freeing their handles, and checking the arguments that describe
// them.
#include "bind/tensor.h"

#include "bind/in_flight.h"

#include "bind/async_work.h"

// Lua's collector sees only the handles, and not the tensors' memory. So a collection is forced
// when that memory has grown by more than each of these: COLLECT_EVERY_BYTES, its least size since
// the last collection, and the size of Lua's own heap.
#define COLLECT_EVERY_BYTES (32 * MIB)

static int metatable;
static size_t least_live_bytes; // since the last collection

RARE _Noreturn void bind_raise_bad_tensor(lua_State *L, int index, const char *call,
                                          const char *what) {
  if (bind_test_tensor(L, index)) {
    bind_raise(L, "%s: %s has been freed", call, what);
  }
  bind_raise(L, "%s: expected a tensor as %s, not %s", call, what, bind_describe(L, index));
}

RARE static void collect(lua_State *L) {
  async_work_complete_finished(L, NULL);
  lua_gc(L, LUA_GCCOLLECT, 0);
  least_live_bytes = tensor_live_bytes();
}

struct tensor *bind_push_unallocated(lua_State *L) {
  size_t live = tensor_live_bytes();
  least_live_bytes = size_min(least_live_bytes, live);
  size_t growth = live - least_live_bytes;
  if (growth > size_max(COLLECT_EVERY_BYTES, least_live_bytes) &&
      growth > (size_t)lua_gc(L, LUA_GCCOUNT, 0) * KIB) {
    collect(L);
  }
  struct tensor_handle *handle = bind_new(L, BIND_TENSOR, sizeof *handle, metatable);
  return &handle->tensor;
}

struct tensor *bind_push_tensor(lua_State *L, const struct device *device,
                                const struct layout *layout, const char *call) {
  struct tensor *tensor = bind_push_unallocated(L);
  struct error error;
  if (!tensor_allocate(tensor, device, layout, &error)) {
    collect(L);
    if (!tensor_allocate(tensor, device, layout, &error)) {
      bind_raise(L, "%s: %s", call, error.text);
    }
  }
  return tensor;
}

void bind_check_shape(lua_State *L, int index, struct layout *layout, int *inferred,
                      const char *call) {
  bool is_list = lua_istable(L, index);
  size_t dimensions = is_list ? lua_objlen(L, index) : 1;
  if (dimensions > TENSOR_DIMENSION_LIMIT) {
    bind_raise(L, "%s: a tensor has at most %d dimensions, not %zu", call, TENSOR_DIMENSION_LIMIT,
               dimensions);
  }
  if (is_list && bind_count_entries(L, index) != dimensions) {
    bind_raise(L, "%s: a shape is a number or a list of numbers; options go after it", call);
  }
  layout->dimensions = (int)dimensions;
  for (int i = 0; i < layout->dimensions; i++) {
    if (is_list) {
      lua_rawgeti(L, index, i + 1);
    } else if (lua_isnone(L, index)) {
      lua_pushnil(L);
    } else {
      lua_pushvalue(L, index);
    }
    if (inferred && *inferred < 0 && lua_tonumber(L, -1) == -1) {
      *inferred = i;
      layout->shape[i] = 1;
    } else {
      layout->shape[i] =
          bind_check_whole(L, -1, 0, BIND_WHOLE_LIMIT, call, "a length in the shape");
    }
    lua_pop(L, 1);
  }
}

struct scalar bind_check_scalar(lua_State *L, int index, const char *call, const char *what) {
  struct scalar scalar;
  if (!bind_to_scalar(L, index, &scalar)) {
    bind_raise(L, "%s: %s must be a number, not %s", call, what, bind_describe(L, index));
  }
  return scalar;
}

struct scalar bind_check_element(lua_State *L, int index, enum dtype dtype, const char *call,
                                 const char *what) {
  if (dtype == DTYPE_BOOL && lua_isboolean(L, index)) {
    return scalar_integer(false, (uint64_t)lua_toboolean(L, index));
  }
  return bind_check_scalar(L, index, call, what);
}

void bind_push_element(lua_State *L, enum dtype dtype, struct scalar value) {
  if (dtype == DTYPE_BOOL) {
    lua_pushboolean(L, value.bits != 0);
  } else {
    bind_push_scalar(L, value);
  }
}

struct tensor *bind_check_self(lua_State *L, const char *call, int arguments) {
  struct tensor *tensor =
      bind_check_tensor(L, 1, call, bind_test_tensor(L, 1) ? "the tensor" : "self (use a colon)");
  // In t:copy(dist.all_to_all(u)), the counts that all_to_all gives second are not meant for us.
  if (lua_gettop(L) == 3 && bind_test_tensor(L, 2) && lua_istable(L, 3) && lua_objlen(L, 3) > 0) {
    lua_pop(L, 1);
  }
  for (int index = arguments + 2; index <= lua_gettop(L); index++) {
    if (!lua_isnil(L, index)) {
      bind_raise(L, "%s: too many arguments; it takes %s", call,
                 arguments ? lua_pushfstring(L, "at most %d", arguments) : "none");
    }
  }
  return tensor;
}

int bind_check_dimension(lua_State *L, int index, const struct tensor *tensor, const char *call) {
  int count = tensor->layout.dimensions;
  double given = lua_type(L, index) == LUA_TNUMBER ? lua_tonumber(L, index) : 0;
  if (!(fabs(given) >= 1 && fabs(given) <= count) || given != trunc(given)) {
    bind_raise(L, "%s: a tensor of shape %s has no dimension %s; they count from 1", call,
               layout_shape_text(&tensor->layout).text, bind_describe(L, index));
  }
  return (int)given + (given < 0 ? count : -1);
}

struct tensor *bind_push_copy(lua_State *L, const struct tensor *source,
                              const struct device *device, enum dtype dtype, const char *call) {
  struct layout layout = source->layout;
  layout.dtype = dtype;
  struct tensor *copy = bind_push_tensor(L, device, &layout, call);
  struct error error;
  bind_await_source(L, copy, source);
  if (!tensor_copy(copy, source, &error)) {
    bind_raise(L, "%s: %s", call, error.text);
  }
  return copy;
}

const struct tensor *bind_on_host(lua_State *L, const struct tensor *tensor, const char *call) {
  if (tensor->storage->device == &device_cpu) {
    return tensor;
  }
  return bind_push_copy(L, tensor, &device_cpu, tensor->layout.dtype, call);
}

const struct tensor *bind_check_operand(lua_State *L, const struct tensor *tensor, bool same_dtype,
                                        const char *call) {
  const struct tensor *other = bind_check_tensor(L, 2, call, "the other tensor");
  const struct layout *a = &tensor->layout;
  const struct layout *b = &other->layout;
  if (tensor->count != other->count ||
      (a->dimensions > 1 && b->dimensions > 1 && !layout_same_shape(a, b))) {
    bind_raise(L, "%s: the shapes %s and %s differ", call, layout_shape_text(a).text,
               layout_shape_text(b).text);
  }
  if (same_dtype && a->dtype != b->dtype) {
    bind_raise(L, "%s: the dtypes %s and %s differ; convert one with :to()", call,
               dtype_names[a->dtype], dtype_names[b->dtype]);
  }
  return other;
}

void bind_await_source(lua_State *L, const struct tensor *target, const struct tensor *source) {
  if (source->storage->device->accelerator && !target->storage->device->accelerator) {
    in_flight_await(L, target, source);
  }
}

struct scalar bind_compute(lua_State *L, struct tensor *target, const struct tensor *source,
                           struct computation computation, const char *call) {
  if (computation_gives_result(&computation) && target->storage->device->accelerator) {
    in_flight_await(L, target, source);
  } else if (source) {
    bind_await_source(L, target, source);
  }
  struct scalar result = {0};
  struct error error;
  if (!tensor_compute(target, source, computation, &result, &error)) {
    bind_raise(L, "%s: %s", call, error.text);
  }
  return result;
}

static int finalise(lua_State *L) {
  struct tensor *tensor = bind_test_tensor(L, 1);
  if (tensor) {
    tensor_release(tensor);
  }
  return 0;
}

static int tensor_free(lua_State *L) {
  struct tensor *tensor = bind_test_tensor(L, 1);
  if (!tensor) {
    bind_raise_bad_tensor(L, 1, "free", "self");
  }
  if (!lua_isnoneornil(L, 2)) {
    bind_raise(L, "free: too many arguments; it takes none");
  }
  if (tensor->storage && tensor->storage->pending_uses > 0) {
    bind_raise(L, "free: pending work holds this tensor; wait for the work first");
  }
  tensor_release(tensor);
  return 0;
}

// tensor_field(tensor, key) returns the field shape, dtype or device. Returns nothing for any other
// key.
static int field(lua_State *L) {
  const char *key = lua_type(L, 2) == LUA_TSTRING ? lua_tostring(L, 2) : "";
  if (strcmp(key, "shape") != 0 && strcmp(key, "dtype") != 0 && strcmp(key, "device") != 0) {
    return 0;
  }
  const struct tensor *tensor = bind_check_tensor(L, 1, key, "the tensor");
  if (strcmp(key, "shape") == 0) {
    lua_createtable(L, tensor->layout.dimensions, 0);
    for (int i = 0; i < tensor->layout.dimensions; i++) {
      lua_pushnumber(L, (double)tensor->layout.shape[i]);
      lua_rawseti(L, -2, i + 1);
    }
  } else if (strcmp(key, "dtype") == 0) {
    lua_pushstring(L, dtype_names[tensor->layout.dtype]);
  } else {
    bind_push_device_name(L, tensor->storage->device);
  }
  return 1;
}

// is_tensor(value) returns whether the value is a tensor, and whether it is a tensor that has not
// been freed.
static int is_tensor(lua_State *L) {
  const struct tensor *tensor = bind_test_tensor(L, 1);
  lua_pushboolean(L, tensor != NULL);
  lua_pushboolean(L, tensor && tensor->storage);
  return 2;
}

void bind_open_tensor(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"is_tensor", is_tensor}, {"tensor_field", field}, {0}});
  bind_push_section(L, "tensor_methods");
  luaL_register(L, NULL, (luaL_Reg[]){{"free", tensor_free}, {0}});
  lua_pop(L, 1);
  bind_push_section(L, "tensor_metatable");
  luaL_register(L, NULL, (luaL_Reg[]){{"__gc", finalise}, {0}});
  metatable = luaL_ref(L, LUA_REGISTRYINDEX);
}
