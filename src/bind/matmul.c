// The matrix product of a device, for util/matmul.lua.
#include <limits.h>

#include "bind/tensor.h"

// multiply_matrices(target, left, right) takes matrices of one device and dtype. It gives false if
// that device cannot multiply them.
static int multiply_matrices(lua_State *L) {
  const struct tensor *target = bind_check_tensor(L, 1, "matmul", "the result");
  const struct tensor *left = bind_check_tensor(L, 2, "matmul", "the tensor");
  const struct tensor *right = bind_check_tensor(L, 3, "matmul", "the other tensor");
  const struct device *device = target->storage->device;
  enum dtype dtype = target->layout.dtype;
  size_t rows = layout_rows(&left->layout);
  size_t inner = layout_rows(&right->layout);
  size_t columns = layout_row_elements(&right->layout);
  luaL_argcheck(L,
                left->storage->device == device && right->storage->device == device &&
                    left->layout.dtype == dtype && right->layout.dtype == dtype &&
                    left->count == rows * inner && target->count == rows * columns &&
                    target->count > 0 && inner > 0,
                1, "the matrices do not fit");
  if (size_max(rows, size_max(inner, columns)) > INT_MAX) {
    bind_raise(L, "matmul: a dimension is over the limit of %d", INT_MAX);
  }
  bool is_half = dtype == DTYPE_F16 || dtype == DTYPE_BF16;
  bool is_possible = device->multiply &&
                     (dtype == DTYPE_F32 || dtype == DTYPE_F64 || (is_half && device->accelerator));
  struct product product = {dtype,     target->data, left->data,  right->data,
                            (int)rows, (int)inner,   (int)columns};
  struct error error;
  if (is_possible && !device->multiply(&product, &error)) {
    bind_raise(L, "matmul: %s", error.text);
  }
  lua_pushboolean(L, is_possible);
  return 1;
}

void bind_open_matmul(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"multiply_matrices", multiply_matrices}, {0}});
}
