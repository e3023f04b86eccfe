// The methods that give a number for a whole tensor, and those that compare two tensors.
#include "bind/options.h"
#include "bind/tensor.h"

static struct scalar summarise(lua_State *L, struct tensor *tensor, enum op op, const char *call) {
  if (tensor->count == 0 && op != OP_SUM) {
    bind_raise(L, "%s: the tensor is empty", call);
  }
  struct computation computation = {.kind = COMPUTE_SUMMARISE, .op = op};
  return tensor->count > 0 ? bind_compute(L, tensor, NULL, computation, call) : scalar_real(0);
}

// OP_AVG stands for the mean.
static int reduce(lua_State *L, enum op op, const char *call) {
  struct tensor *tensor = bind_check_self(L, call, 1);
  struct options options;
  options_read(L, 2, ALLOW(DIM), call, &options);
  if (options.at[OPTION_DIM]) {
    int dimension = bind_check_dimension(L, options.at[OPTION_DIM], tensor, call);
    bind_push_function(L, "distrun.util.reduce_along", "run");
    lua_pushvalue(L, 1);
    lua_pushinteger(L, dimension + 1);
    lua_pushstring(L, call);
    lua_call(L, 3, 1);
  } else if (op == OP_AVG) {
    if (dtype_size(tensor->layout.dtype) == 8 && !dtype_is_real(tensor->layout.dtype)) {
      tensor =
          bind_push_copy(L, tensor, tensor->storage->device, DTYPE_F64, call); // Its sum may wrap.
    }
    double total = scalar_to_f64(summarise(L, tensor, OP_SUM, call));
    bind_push_scalar(L, scalar_real(total / (double)tensor->count));
  } else if (op == OP_SUM) {
    bind_push_scalar(L, summarise(L, tensor, op, call));
  } else {
    bind_push_element(L, tensor->layout.dtype, summarise(L, tensor, op, call));
  }
  return 1;
}

static int sum(lua_State *L) { return reduce(L, OP_SUM, "sum"); }
static int mean(lua_State *L) { return reduce(L, OP_AVG, "mean"); }
static int min(lua_State *L) { return reduce(L, OP_MIN, "min"); }
static int max(lua_State *L) { return reduce(L, OP_MAX, "max"); }

static int find_extreme(lua_State *L, enum op op, const char *call) {
  struct tensor *tensor = bind_check_self(L, call, 0);
  struct computation find = {
      .kind = COMPUTE_FIND, .value = summarise(L, tensor, op, call), .first = 1};
  bind_push_scalar(L, bind_compute(L, tensor, NULL, find, call));
  return 1;
}

static int argmin(lua_State *L) { return find_extreme(L, OP_MIN, "argmin"); }
static int argmax(lua_State *L) { return find_extreme(L, OP_MAX, "argmax"); }

static struct scalar multiply(lua_State *L, struct tensor *tensor, const struct tensor *other,
                              const char *call) {
  return tensor->count > 0
             ? bind_compute(L, tensor, other, (struct computation){.kind = COMPUTE_DOT}, call)
             : scalar_real(0);
}

static int dot(lua_State *L) {
  struct tensor *tensor = bind_check_self(L, "dot", 1);
  bind_push_scalar(L, multiply(L, tensor, bind_check_operand(L, tensor, true, "dot"), "dot"));
  return 1;
}

static int norm(lua_State *L) {
  struct tensor *tensor = bind_check_self(L, "norm", 0);
  if (!dtype_is_real(tensor->layout.dtype)) {
    tensor = bind_push_copy(L, tensor, tensor->storage->device, DTYPE_F64, "norm");
  }
  bind_push_scalar(L, scalar_real(sqrt(multiply(L, tensor, tensor, "norm").real)));
  return 1;
}

// Tensors of different shapes are not close. Different dtypes are compared as f64.
static int compare(lua_State *L, struct tensor *tensor, double rtol, double atol,
                   const char *call) {
  const struct tensor *other = bind_check_tensor(L, 2, call, "the other tensor");
  bool close = layout_same_shape(&tensor->layout, &other->layout);
  if (close && tensor->layout.dtype != other->layout.dtype) {
    tensor = bind_push_copy(L, tensor, tensor->storage->device, DTYPE_F64, call);
    other = bind_push_copy(L, other, other->storage->device, DTYPE_F64, call);
  }
  struct computation computation = {.kind = COMPUTE_COMPARE, .rtol = rtol, .atol = atol};
  lua_pushboolean(L, close && bind_compute(L, tensor, other, computation, call).bits == 0);
  return 1;
}

static int equal(lua_State *L) { return compare(L, bind_check_self(L, "equal", 1), 0, 0, "equal"); }

static double read_tolerance(lua_State *L, int index, double fallback) {
  if (index && !(lua_type(L, index) == LUA_TNUMBER && lua_tonumber(L, index) >= 0)) {
    bind_raise(L, "allclose: a tolerance must be 0 or more, not %s", bind_describe(L, index));
  }
  return index ? lua_tonumber(L, index) : fallback;
}

static int allclose(lua_State *L) {
  struct tensor *tensor = bind_check_self(L, "allclose", 2);
  struct options options;
  options_read(L, 3, ALLOW(RTOL) | ALLOW(ATOL), "allclose", &options);
  return compare(L, tensor, read_tolerance(L, options.at[OPTION_RTOL], 1e-5),
                 read_tolerance(L, options.at[OPTION_ATOL], 1e-8), "allclose");
}

void bind_open_tensor_summaries(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"sum", sum},           {"mean", mean},     {"min", min}, {"max", max},
      {"argmin", argmin},     {"argmax", argmax}, {"dot", dot}, {"norm", norm},
      {"allclose", allclose}, {"equal", equal},   {0}};
  bind_push_section(L, "tensor_methods");
  luaL_register(L, NULL, methods);
}
