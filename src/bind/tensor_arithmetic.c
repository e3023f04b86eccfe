// The methods that change each element of a tensor in place.
#include "bind/options.h"
#include "bind/tensor.h"

// Gives a number the kind of scalar that the tensor's elements have.
static struct scalar check_fit(lua_State *L, const struct tensor *tensor, struct scalar value,
                               const char *call) {
  enum dtype dtype = tensor->layout.dtype;
  if (dtype_is_real(dtype)) {
    return scalar_real(scalar_to_f64(value));
  }
  if (value.real - trunc(value.real) != 0) {
    bind_raise(L, "%s: a tensor of %s takes a whole number, not %g", call, dtype_names[dtype],
               value.real);
  }
  return scalar_integer(dtype_is_signed(dtype), scalar_to_bits(value));
}

// Runs the computation with argument 2, which is a number or a tensor.
static int combine(lua_State *L, struct tensor *tensor, struct computation computation,
                   const char *call) {
  const struct tensor *other = NULL;
  if (bind_to_scalar(L, 2, &computation.value)) {
    computation.value = check_fit(L, tensor, computation.value, call);
  } else {
    other = bind_check_operand(L, tensor, true, call);
  }
  bind_compute(L, tensor, other, computation, call);
  lua_settop(L, 1);
  return 1;
}

static int add_scaled(lua_State *L, double sign, const char *call) {
  struct tensor *tensor = bind_check_self(L, call, 2);
  struct options options;
  options_read(L, 3, ALLOW(ALPHA), call, &options);
  int alpha = options.at[OPTION_ALPHA];
  if (!alpha && sign > 0) {
    return combine(L, tensor, (struct computation){.kind = COMPUTE_COMBINE, .op = OP_SUM}, call);
  }
  if (tensor->layout.dtype == DTYPE_BOOL) {
    bind_raise(L, "%s: a tensor of bool has no difference and no multiple; convert it with :to()",
               call);
  }
  struct scalar scale = alpha ? bind_check_scalar(L, alpha, call, "alpha") : scalar_real(1);
  scale = element_multiply_wide(tensor->layout.dtype, check_fit(L, tensor, scale, call),
                                check_fit(L, tensor, scalar_real(sign), call));
  return combine(
      L, tensor,
      (struct computation){.kind = COMPUTE_APPLY, .function = FUNCTION_ADD_SCALED, .scale = scale},
      call);
}

static int add(lua_State *L) { return add_scaled(L, 1, "add"); }
static int subtract(lua_State *L) { return add_scaled(L, -1, "sub"); }

static int multiply(lua_State *L) {
  return combine(L, bind_check_self(L, "mul", 1),
                 (struct computation){.kind = COMPUTE_COMBINE, .op = OP_PROD}, "mul");
}

static struct tensor *check_real_self(lua_State *L, const char *call, int arguments) {
  struct tensor *tensor = bind_check_self(L, call, arguments);
  if (!dtype_is_real(tensor->layout.dtype)) {
    bind_raise(L, "%s: a tensor of %s cannot hold the result; convert it with :to()", call,
               dtype_names[tensor->layout.dtype]);
  }
  return tensor;
}

static int divide(lua_State *L) {
  return combine(L, check_real_self(L, "div", 1),
                 (struct computation){.kind = COMPUTE_APPLY, .function = FUNCTION_DIV}, "div");
}

static int apply(lua_State *L, struct tensor *tensor, const struct tensor *other,
                 enum element_function function, const char *call) {
  bind_compute(L, tensor, other, (struct computation){.kind = COMPUTE_APPLY, .function = function},
               call);
  lua_settop(L, 1);
  return 1;
}

static int absolute(lua_State *L) {
  return apply(L, bind_check_self(L, "abs", 0), NULL, FUNCTION_ABS, "abs");
}
static int square_root(lua_State *L) {
  return apply(L, check_real_self(L, "sqrt", 0), NULL, FUNCTION_SQRT, "sqrt");
}

// keep_extremes(tensor, other, "min" or "max") leaves the lesser or the greater of each pair in
// `tensor`.
static int keep_extremes(lua_State *L) {
  const char *call = luaL_checkstring(L, 3);
  struct tensor *tensor = bind_check_tensor(L, 1, call, "the tensor");
  return apply(L, tensor, bind_check_operand(L, tensor, true, call),
               strcmp(call, "min") == 0 ? FUNCTION_MINIMUM : FUNCTION_MAXIMUM, call);
}

void bind_open_tensor_arithmetic(lua_State *L) {
  static const luaL_Reg methods[] = {{"add", add},
                                     {"sub", subtract},
                                     {"mul", multiply},
                                     {"div", divide},
                                     {"abs", absolute},
                                     {"sqrt", square_root},
                                     {0}};
  luaL_register(L, NULL, (luaL_Reg[]){{"keep_extremes", keep_extremes}, {0}});
  bind_push_section(L, "tensor_methods");
  luaL_register(L, NULL, methods);
}
