// The functions that make tensors.
#include "bind/options.h"
#include "bind/tensor.h"

static uint64_t random_seed, random_position;

// Reads the options at `index` into the layout's dtype, and returns the device.
static const struct device *read_options(lua_State *L, int index, struct layout *layout,
                                         const char *call) {
  struct options options;
  options_read(L, index, ALLOW(DTYPE) | ALLOW(DEVICE), call, &options);
  int dtype = options.at[OPTION_DTYPE];
  layout->dtype = dtype ? options_dtype(L, dtype, call) : DTYPE_F32;
  return bind_check_device(L, options.at[OPTION_DEVICE], call);
}

static struct tensor *push_shaped(lua_State *L, int options_index, const char *call) {
  struct layout layout = {0};
  bind_check_shape(L, 1, &layout, NULL, call);
  const struct device *device = read_options(L, options_index, &layout, call);
  return bind_push_tensor(L, device, &layout, call);
}

static int push_filled(lua_State *L, struct scalar value, const char *call) {
  bind_compute(L, push_shaped(L, 2, call), NULL,
               (struct computation){.kind = COMPUTE_FILL, .value = value}, call);
  return 1;
}

static int empty(lua_State *L) {
  push_shaped(L, 2, "empty");
  return 1;
}

static int zeros(lua_State *L) { return push_filled(L, scalar_real(0), "zeros"); }

static int ones(lua_State *L) { return push_filled(L, scalar_real(1), "ones"); }

static int full(lua_State *L) {
  lua_settop(L, lua_gettop(L) > 3 ? lua_gettop(L) : 3);
  struct tensor *tensor = push_shaped(L, 3, "full");
  struct scalar value = bind_check_element(L, 2, tensor->layout.dtype, "full", "the value");
  bind_compute(L, tensor, NULL, (struct computation){.kind = COMPUTE_FILL, .value = value}, "full");
  return 1;
}

static int arange(lua_State *L) {
  bind_check_whole(L, 1, 0, BIND_WHOLE_LIMIT, "arange", "the length");
  bind_compute(L, push_shaped(L, 2, "arange"), NULL, (struct computation){.kind = COMPUTE_ARANGE},
               "arange");
  return 1;
}

static int random_tensor(lua_State *L) {
  struct tensor *tensor = push_shaped(L, 2, "rand");
  if (!dtype_is_real(tensor->layout.dtype)) {
    bind_raise(L, "rand: its numbers lie in [0, 1), which %s cannot hold",
               dtype_names[tensor->layout.dtype]);
  }
  bind_compute(
      L, tensor, NULL,
      (struct computation){.kind = COMPUTE_RANDOM, .seed = random_seed, .first = random_position},
      "rand");
  random_position += tensor->count;
  return 1;
}

static int seed(lua_State *L) {
  random_seed = digest_add(0, scalar_to_bits(bind_check_scalar(L, 1, "manual_seed", "the seed")));
  random_position = 0;
  return 0;
}

// Finds the shape of the nested lists on top of the stack, from the first list at each depth.
static void measure_nested(lua_State *L, struct layout *layout) {
  int top = lua_gettop(L);
  while (lua_istable(L, -1)) {
    if (layout->dimensions == TENSOR_DIMENSION_LIMIT) {
      bind_raise(L, "tensor: a tensor has at most %d dimensions", TENSOR_DIMENSION_LIMIT);
    }
    layout->shape[layout->dimensions++] = lua_objlen(L, -1);
    lua_rawgeti(L, -1, 1);
  }
  lua_settop(L, top);
}

// Pops the number or the nested lists on top of the stack, and stores them in the tensor from the
// element `*next` on.
static void store_nested(lua_State *L, struct tensor *tensor, int depth, size_t *next) {
  const struct layout *layout = &tensor->layout;
  if (depth == layout->dimensions) {
    element_store(layout->dtype, tensor->data, (*next)++,
                  bind_check_element(L, -1, layout->dtype, "tensor", "each element"));
    lua_pop(L, 1);
    return;
  }
  size_t length = layout->shape[depth];
  if (!lua_istable(L, -1) || bind_count_entries(L, lua_gettop(L)) != length) {
    bind_raise(L,
               "tensor: the lists are ragged: each at depth %d must have the entries 1 to %zu, and "
               "no others",
               depth + 1, length);
  }
  for (size_t i = 1; i <= length; i++) {
    lua_rawgeti(L, -1, (int)i);
    store_nested(L, tensor, depth + 1, next);
  }
  lua_pop(L, 1);
}

// `host` is the CPU tensor on top of the stack. If `device` is another device, pushes a copy on
// that device. Returns 1, the number of results.
static int return_on_device(lua_State *L, const struct tensor *host, const struct device *device,
                            const char *call) {
  struct error error;
  if (device != &device_cpu &&
      !tensor_copy(bind_push_tensor(L, device, &host->layout, call), host, &error)) {
    bind_raise(L, "%s: %s", call, error.text);
  }
  return 1;
}

static int from_list(lua_State *L) {
  if (!lua_istable(L, 1)) {
    bind_check_scalar(L, 1, "tensor", "the data, unless it is a list,");
  }
  struct layout layout = {0};
  const struct device *device = read_options(L, 2, &layout, "tensor");
  luaL_checkstack(L, 2 * TENSOR_DIMENSION_LIMIT, NULL);
  lua_pushvalue(L, 1);
  measure_nested(L, &layout);
  struct tensor *host = bind_push_tensor(L, &device_cpu, &layout, "tensor");
  lua_pushvalue(L, 1);
  store_nested(L, host, 0, &(size_t){0});
  return return_on_device(L, host, device, "tensor");
}

static int from_bytes(lua_State *L) {
  if (lua_type(L, 1) != LUA_TSTRING) {
    bind_raise(L, "from_bytes: expected a string, not %s", bind_describe(L, 1));
  }
  size_t bytes;
  const char *data = lua_tolstring(L, 1, &bytes);
  struct layout layout = {.dimensions = 1};
  const struct device *device = read_options(L, 2, &layout, "from_bytes");
  if (bytes % dtype_size(layout.dtype) != 0) {
    bind_raise(L, "from_bytes: %zu bytes are not a whole number of %s elements", bytes,
               dtype_names[layout.dtype]);
  }
  layout.shape[0] = bytes / dtype_size(layout.dtype);
  struct tensor *tensor = bind_push_tensor(L, device, &layout, "from_bytes");
  struct error error;
  if (!device->upload(tensor->data, data, bytes, &error)) {
    bind_raise(L, "from_bytes: %s", error.text);
  }
  return 1;
}

static int from_pointer(lua_State *L) {
  struct layout layout = {0};
  bind_check_shape(L, 2, &layout, NULL, "from_pointer");
  const struct device *device = read_options(L, 3, &layout, "from_pointer");
  size_t count;
  if (!layout_count(&layout, &count)) {
    bind_raise(L, "from_pointer: the shape %s is too large", layout_shape_text(&layout).text);
  }
  bind_push_function(L, "distrun.util.cdata", "check_pointer");
  lua_pushvalue(L, 1);
  lua_pushnumber(L, (double)(count * dtype_size(layout.dtype)));
  lua_call(L, 2, 1);
  void *data = *(void *const *)lua_topointer(L, -1);
  if ((uintptr_t)data % dtype_size(layout.dtype) != 0) {
    bind_raise(L, "from_pointer: the pointer is not aligned for %s", dtype_names[layout.dtype]);
  }
  tensor_borrow(bind_push_unallocated(L), device, &layout, data);
  // The tensor's environment table keeps the cdata alive, since the cdata may own the memory.
  lua_createtable(L, 1, 0);
  lua_pushvalue(L, 1);
  lua_rawseti(L, -2, 1);
  lua_setfenv(L, -2);
  return 1;
}

void bind_open_constructors(lua_State *L) {
  static const luaL_Reg constructors[] = {
      {"tensor", from_list},
      {"empty", empty},
      {"zeros", zeros},
      {"ones", ones},
      {"full", full},
      {"rand", random_tensor},
      {"arange", arange},
      {"from_bytes", from_bytes},
      {"from_pointer", from_pointer},
      {0},
  };
  luaL_register(L, NULL, (luaL_Reg[]){{"seed", seed}, {0}});
  bind_push_section(L, "constructors");
  luaL_register(L, NULL, constructors);
}
