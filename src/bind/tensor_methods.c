// The methods that read, write, copy and convert a tensor.
#include "bind/in_flight.h"
#include "bind/options.h"
#include "bind/tensor.h"

// LuaJIT's limits on a string's bytes and a list's length, rounded down.
#define STRING_LIMIT (2 * GIB - KIB)
#define LIST_LIMIT ((size_t)1 << 27)

static int return_self(lua_State *L) {
  lua_settop(L, 1);
  return 1;
}

static int numel(lua_State *L) {
  lua_pushnumber(L, (double)bind_check_self(L, "numel", 0)->count);
  return 1;
}

static int nbytes(lua_State *L) {
  lua_pushnumber(L, (double)tensor_bytes(bind_check_self(L, "nbytes", 0)));
  return 1;
}

// Returns the address of an element. Its indices are the `given` arguments from argument 2 on.
static char *locate_element(lua_State *L, const struct tensor *tensor, int given,
                            const char *call) {
  const struct layout *layout = &tensor->layout;
  if (given != layout->dimensions || tensor->count == 0) {
    bind_raise(L, "%s: a tensor of shape %s has no element with %d ind%s", call,
               layout_shape_text(layout).text, given, given == 1 ? "ex" : "ices");
  }
  size_t at = 0;
  for (int i = 0; i < given; i++) {
    at = at * layout->shape[i] +
         bind_check_whole(L, 2 + i, 1, layout->shape[i], call, "the index") - 1;
  }
  return tensor->data + at * dtype_size(layout->dtype);
}

static int push_element(lua_State *L, const struct tensor *tensor, const char *at,
                        const char *call) {
  _Alignas(8) char element[8];
  struct error error;
  if (tensor->storage->device->accelerator) {
    in_flight_await(L, tensor, NULL);
  }
  if (!tensor->storage->device->download(element, at, dtype_size(tensor->layout.dtype), &error)) {
    bind_raise(L, "%s: %s", call, error.text);
  }
  bind_push_element(L, tensor->layout.dtype, element_load(tensor->layout.dtype, element, 0));
  return 1;
}

static int get(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "get", TENSOR_DIMENSION_LIMIT);
  return push_element(L, tensor, locate_element(L, tensor, lua_gettop(L) - 1, "get"), "get");
}

static int item(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "item", 0);
  if (tensor->count != 1) {
    bind_raise(L, "item: the tensor has %zu elements, not 1", tensor->count);
  }
  return push_element(L, tensor, tensor->data, "item");
}

static int set(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "set", TENSOR_DIMENSION_LIMIT + 1);
  int top = lua_gettop(L);
  _Alignas(8) char element[8];
  element_store(tensor->layout.dtype, element, 0,
                bind_check_element(L, top > 1 ? top : 2, tensor->layout.dtype, "set", "the value"));
  char *at = locate_element(L, tensor, top - 2, "set");
  struct error error;
  if (!tensor->storage->device->upload(at, element, dtype_size(tensor->layout.dtype), &error)) {
    bind_raise(L, "set: %s", error.text);
  }
  return return_self(L);
}

static void push_nested(lua_State *L, const struct tensor *tensor, int depth, size_t *next) {
  if (depth == tensor->layout.dimensions) {
    bind_push_element(L, tensor->layout.dtype,
                      element_load(tensor->layout.dtype, tensor->data, (*next)++));
    return;
  }
  size_t length = tensor->layout.shape[depth];
  if (length > LIST_LIMIT) {
    bind_raise(L, "tolist: a Lua list cannot hold %zu elements; use narrow first", length);
  }
  lua_createtable(L, (int)length, 0);
  for (size_t i = 1; i <= length; i++) {
    push_nested(L, tensor, depth + 1, next);
    lua_rawseti(L, -2, (int)i);
  }
}

static int tolist(lua_State *L) {
  push_nested(L, bind_on_host(L, bind_check_self(L, "tolist", 0), "tolist"), 0, &(size_t){0});
  return 1;
}

static int bytes(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "bytes", 0);
  if (tensor_bytes(tensor) > STRING_LIMIT) {
    bind_raise(L, "bytes: a Lua string holds less than 2 GiB; use narrow first");
  }
  lua_pushlstring(L, bind_on_host(L, tensor, "bytes")->data, tensor_bytes(tensor));
  return 1;
}

static int fill(lua_State *L) {
  struct tensor *tensor = bind_check_self(L, "fill", 1);
  struct scalar value = bind_check_element(L, 2, tensor->layout.dtype, "fill", "the value");
  bind_compute(L, tensor, NULL, (struct computation){.kind = COMPUTE_FILL, .value = value}, "fill");
  return return_self(L);
}

static int copy(lua_State *L) {
  struct tensor *tensor = bind_check_self(L, "copy", 1);
  struct error error;
  const struct tensor *source = bind_check_operand(L, tensor, false, "copy");
  bind_await_source(L, tensor, source);
  if (!tensor_copy(tensor, source, &error)) {
    bind_raise(L, "copy: %s", error.text);
  }
  return return_self(L);
}

static int clone_tensor(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "clone", 1);
  struct options options;
  options_read(L, 2, ALLOW(DTYPE) | ALLOW(DEVICE), "clone", &options);
  int device = options.at[OPTION_DEVICE];
  int dtype = options.at[OPTION_DTYPE];
  bind_push_copy(L, tensor,
                 device ? bind_check_device(L, device, "clone") : tensor->storage->device,
                 dtype ? options_dtype(L, dtype, "clone") : tensor->layout.dtype, "clone");
  return 1;
}

// As in torch, this returns the tensor itself if it already has that dtype or is on that device.
static int to(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "to", 1);
  lua_settop(L, 2);
  enum dtype dtype =
      lua_type(L, 2) == LUA_TSTRING ? dtype_from_name(lua_tostring(L, 2)) : DTYPE_COUNT;
  const struct device *device = tensor->storage->device;
  if (dtype == DTYPE_COUNT) {
    bind_push_function(L, "distrun.process.device", "is_name");
    lua_pushvalue(L, 2);
    lua_call(L, 1, 1);
    dtype = lua_toboolean(L, -1) ? tensor->layout.dtype : options_dtype(L, 2, "to");
    device = bind_check_device(L, 2, "to");
  }
  if (dtype == tensor->layout.dtype && device == tensor->storage->device) {
    return return_self(L);
  }
  bind_push_copy(L, tensor, device, dtype, "to");
  return 1;
}

static int ptr(lua_State *L) {
  bind_push_pointer(L, bind_check_self(L, "ptr", 0)->data);
  return 1;
}

void bind_open_tensor_methods(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"numel", numel},
      {"nbytes", nbytes},
      {"get", get},
      {"set", set},
      {"item", item},
      {"tolist", tolist},
      {"bytes", bytes},
      {"fill", fill},
      {"copy", copy},
      {"clone", clone_tensor},
      {"to", to},
      {"ptr", ptr},
      {0},
  };
  bind_push_section(L, "tensor_methods");
  luaL_register(L, NULL, methods);
}
