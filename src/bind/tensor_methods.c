// The methods of a tensor.
#include "bind/in_flight.h"
#include "bind/options.h"
#include "bind/tensor.h"

// LuaJIT's limits on a string's bytes and a list's length, rounded down.
#define STRING_LIMIT (2 * GIB - KIB)
#define LIST_LIMIT ((size_t)1 << 27)

static struct tensor *self(lua_State *L, const char *call) {
  return bind_check_tensor(L, 1, call,
                           bind_test_tensor(L, 1) ? "the tensor" : "self (use a colon)");
}

static int return_self(lua_State *L) {
  lua_settop(L, 1);
  return 1;
}

static int numel(lua_State *L) {
  lua_pushnumber(L, (double)self(L, "numel")->count);
  return 1;
}

static int nbytes(lua_State *L) {
  lua_pushnumber(L, (double)tensor_bytes(self(L, "nbytes")));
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
  bind_push_scalar(L, element_load(tensor->layout.dtype, element, 0));
  return 1;
}

static int get(lua_State *L) {
  const struct tensor *tensor = self(L, "get");
  return push_element(L, tensor, locate_element(L, tensor, lua_gettop(L) - 1, "get"), "get");
}

static int item(lua_State *L) {
  const struct tensor *tensor = self(L, "item");
  if (tensor->count != 1) {
    bind_raise(L, "item: the tensor has %zu elements, not 1", tensor->count);
  }
  return push_element(L, tensor, tensor->data, "item");
}

static int set(lua_State *L) {
  const struct tensor *tensor = self(L, "set");
  int top = lua_gettop(L);
  _Alignas(8) char element[8];
  element_store(tensor->layout.dtype, element, 0,
                bind_check_scalar(L, top > 1 ? top : 2, "set", "the value"));
  char *at = locate_element(L, tensor, top - 2, "set");
  struct error error;
  if (!tensor->storage->device->upload(at, element, dtype_size(tensor->layout.dtype), &error)) {
    bind_raise(L, "set: %s", error.text);
  }
  return return_self(L);
}

static struct tensor *push_copy(lua_State *L, const struct tensor *source,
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

// Returns the tensor itself if it is on the CPU. Otherwise returns a copy on the CPU, which stays
// on the stack.
static const struct tensor *on_host(lua_State *L, const struct tensor *tensor, const char *call) {
  if (tensor->storage->device == &device_cpu) {
    return tensor;
  }
  return push_copy(L, tensor, &device_cpu, tensor->layout.dtype, call);
}

static void push_nested(lua_State *L, const struct tensor *tensor, int depth, size_t *next) {
  if (depth == tensor->layout.dimensions) {
    bind_push_scalar(L, element_load(tensor->layout.dtype, tensor->data, (*next)++));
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
  push_nested(L, on_host(L, self(L, "tolist"), "tolist"), 0, &(size_t){0});
  return 1;
}

static int bytes(lua_State *L) {
  const struct tensor *tensor = self(L, "bytes");
  if (tensor_bytes(tensor) > STRING_LIMIT) {
    bind_raise(L, "bytes: a Lua string holds less than 2 GiB; use narrow first");
  }
  lua_pushlstring(L, on_host(L, tensor, "bytes")->data, tensor_bytes(tensor));
  return 1;
}

static int fill(lua_State *L) {
  struct tensor *tensor = self(L, "fill");
  struct scalar value = bind_check_scalar(L, 2, "fill", "the value");
  bind_compute(L, tensor, NULL, (struct computation){.kind = COMPUTE_FILL, .value = value}, "fill");
  return return_self(L);
}

// Returns the tensor at argument 2. It must have as many elements as `tensor`, and also the same
// shape if both have several dimensions.
static const struct tensor *check_operand(lua_State *L, const struct tensor *tensor,
                                          bool same_dtype, const char *call) {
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

static int combine(lua_State *L, enum op op, const char *call) {
  struct tensor *tensor = self(L, call);
  struct computation computation = {.kind = COMPUTE_COMBINE, .op = op};
  const struct tensor *other = NULL;
  struct scalar value;
  if (!bind_to_scalar(L, 2, &value)) {
    other = check_operand(L, tensor, true, call);
  } else if (dtype_is_real(tensor->layout.dtype)) {
    computation.value = scalar_real(scalar_to_f64(value));
  } else if (value.real - trunc(value.real) == 0) {
    computation.value =
        scalar_integer(dtype_is_signed(tensor->layout.dtype), scalar_to_bits(value));
  } else {
    bind_raise(L, "%s: a tensor of %s takes a whole number, not %g", call,
               dtype_names[tensor->layout.dtype], value.real);
  }
  bind_compute(L, tensor, other, computation, call);
  return return_self(L);
}

static int add(lua_State *L) { return combine(L, OP_SUM, "add"); }
static int mul(lua_State *L) { return combine(L, OP_PROD, "mul"); }

static int copy(lua_State *L) {
  struct tensor *tensor = self(L, "copy");
  struct error error;
  const struct tensor *source = check_operand(L, tensor, false, "copy");
  bind_await_source(L, tensor, source);
  if (!tensor_copy(tensor, source, &error)) {
    bind_raise(L, "copy: %s", error.text);
  }
  return return_self(L);
}

static int clone_tensor(lua_State *L) {
  const struct tensor *tensor = self(L, "clone");
  push_copy(L, tensor, tensor->storage->device, tensor->layout.dtype, "clone");
  return 1;
}

// As in torch, this returns the tensor itself if it already has that dtype or is on that device.
static int to(lua_State *L) {
  const struct tensor *tensor = self(L, "to");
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
  push_copy(L, tensor, device, dtype, "to");
  return 1;
}

static int push_view(lua_State *L, const struct tensor *base, const struct layout *layout,
                     size_t first) {
  tensor_view(bind_push_unallocated(L), base, layout, first);
  // The view shares the environment table, which keeps the owner of borrowed memory alive.
  lua_getfenv(L, 1);
  lua_setfenv(L, -2);
  return 1;
}

static int view(lua_State *L) {
  const struct tensor *tensor = self(L, "view");
  if (lua_gettop(L) > 2) {
    bind_raise(L, "view: the shape goes in one list, like {2, 3}");
  }
  struct layout layout = {.dtype = tensor->layout.dtype};
  int inferred = -1;
  bind_check_shape(L, 2, &layout, &inferred, "view");
  size_t count;
  if (inferred >= 0 && layout_count(&layout, &count) && count > 0) {
    layout.shape[inferred] = tensor->count / count;
  }
  if (!layout_count(&layout, &count) || count != tensor->count) {
    bind_raise(L, "view: the shape %s does not fit %zu elements", layout_shape_text(&layout).text,
               tensor->count);
  }
  return push_view(L, tensor, &layout, 0);
}

static int narrow(lua_State *L) {
  const struct tensor *tensor = self(L, "narrow");
  size_t rows = layout_rows(&tensor->layout);
  size_t first = bind_check_whole(L, 2, 1, rows + 1, "narrow", "the first row") - 1;
  size_t count = bind_check_whole(L, 3, 0, rows - first, "narrow", "the count");
  struct layout layout = layout_with_rows(&tensor->layout, count);
  return push_view(L, tensor, &layout, first * layout_row_elements(&layout));
}

static int summarise(lua_State *L, enum op op) {
  const char *call = op_names[op];
  struct tensor *tensor = self(L, call);
  if (tensor->count == 0 && op != OP_SUM) {
    bind_raise(L, "%s: the tensor is empty", call);
  }
  struct computation computation = {.kind = COMPUTE_SUMMARISE, .op = op};
  struct scalar result = scalar_real(0);
  if (tensor->count > 0) {
    result = bind_compute(L, tensor, NULL, computation, call);
  }
  bind_push_scalar(L, result);
  return 1;
}

static int sum(lua_State *L) { return summarise(L, OP_SUM); }
static int min(lua_State *L) { return summarise(L, OP_MIN); }
static int max(lua_State *L) { return summarise(L, OP_MAX); }

// Tensors of different shapes are not close. Different dtypes are compared as f64.
static int compare(lua_State *L, double rtol, double atol, const char *call) {
  struct tensor *tensor = self(L, call);
  const struct tensor *other = bind_check_tensor(L, 2, call, "the other tensor");
  bool close = layout_same_shape(&tensor->layout, &other->layout);
  if (close && tensor->layout.dtype != other->layout.dtype) {
    tensor = push_copy(L, tensor, tensor->storage->device, DTYPE_F64, call);
    other = push_copy(L, other, other->storage->device, DTYPE_F64, call);
  }
  struct computation computation = {.kind = COMPUTE_COMPARE, .rtol = rtol, .atol = atol};
  lua_pushboolean(L, close && bind_compute(L, tensor, other, computation, call).bits == 0);
  return 1;
}

static int equal(lua_State *L) { return compare(L, 0, 0, "equal"); }

static double read_tolerance(lua_State *L, int index, double fallback) {
  if (index && !(lua_type(L, index) == LUA_TNUMBER && lua_tonumber(L, index) >= 0)) {
    bind_raise(L, "allclose: a tolerance must be 0 or more, not %s", bind_describe(L, index));
  }
  return index ? lua_tonumber(L, index) : fallback;
}

static int allclose(lua_State *L) {
  struct options options;
  options_read(L, 3, ALLOW(RTOL) | ALLOW(ATOL), "allclose", &options);
  return compare(L, read_tolerance(L, options.at[OPTION_RTOL], 1e-5),
                 read_tolerance(L, options.at[OPTION_ATOL], 1e-8), "allclose");
}

// Reads two arguments from `index` on: the first element of the first row, counted from 0, and the
// pitch. Checks that the rows fit in the tensor, and returns the address of the first row.
static char *check_rows(lua_State *L, int index, const struct tensor *tensor, size_t count,
                        size_t width, size_t *pitch_bytes) {
  size_t first = bind_check_whole(L, index, 0, tensor->count, "copy_rows", "the first element");
  size_t pitch = bind_check_whole(L, index + 1, 0, tensor->count, "copy_rows", "the pitch");
  size_t room = tensor->count - first;
  luaL_argcheck(L, width <= room && (pitch == 0 || count - 1 <= (room - width) / pitch), index,
                "the rows do not fit");
  *pitch_bytes = pitch * dtype_size(tensor->layout.dtype);
  return tensor->data + first * dtype_size(tensor->layout.dtype);
}

// copy_rows(count, width, target, first, pitch, source, first, pitch) copies `count` rows. A pitch
// is the distance from one row to the next. Widths, positions and pitches count elements.
static int copy_rows(lua_State *L) {
  const struct tensor *target = bind_check_tensor(L, 3, "copy_rows", "the target");
  const struct tensor *source = bind_check_tensor(L, 6, "copy_rows", "the source");
  const struct device *device = target->storage->device;
  luaL_argcheck(L,
                source->storage->device == device && source->layout.dtype == target->layout.dtype,
                6, "another device or dtype");
  size_t count = bind_check_whole(L, 1, 1, target->count, "copy_rows", "the count");
  size_t width = bind_check_whole(L, 2, 1, target->count, "copy_rows", "the width");
  struct rows rows = {.count = count, .width = width * dtype_size(target->layout.dtype)};
  rows.target = check_rows(L, 4, target, count, width, &rows.target_pitch);
  rows.source = check_rows(L, 7, source, count, width, &rows.source_pitch);
  struct error error;
  bool copied = device->copy_rows ? device->copy_rows(&rows, &error)
                                  : device_copy_each_row(device, &rows, &error);
  if (!copied) {
    bind_raise(L, "copy: %s", error.text);
  }
  return 0;
}

static int ptr(lua_State *L) {
  bind_push_pointer(L, self(L, "ptr")->data);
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
      {"add", add},
      {"mul", mul},
      {"copy", copy},
      {"clone", clone_tensor},
      {"to", to},
      {"view", view},
      {"narrow", narrow},
      {"sum", sum},
      {"min", min},
      {"max", max},
      {"allclose", allclose},
      {"equal", equal},
      {"ptr", ptr},
      {0},
  };
  luaL_register(L, NULL, (luaL_Reg[]){{"copy_rows", copy_rows}, {0}});
  bind_push_section(L, "tensor_methods");
  luaL_register(L, NULL, methods);
}
