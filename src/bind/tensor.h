// Tensors as Lua values.
#pragma once

#include "bind/bind.h"
#include "core/tensor.h"

struct tensor_handle {
  enum bind_tag tag;
  struct tensor tensor;
};

// Returns the tensor at `index`, even if it has been freed. Returns NULL for any other value.
static inline struct tensor *bind_test_tensor(lua_State *L, int index) {
  struct tensor_handle *handle = bind_test(L, index, BIND_TENSOR, sizeof *handle);
  return handle ? &handle->tensor : NULL;
}

// Raises the error for an argument that is not a tensor, or is a tensor that has been freed.
_Noreturn void bind_raise_bad_tensor(lua_State *L, int index, const char *call, const char *what);

static inline struct tensor *bind_check_tensor(lua_State *L, int index, const char *call,
                                               const char *what) {
  struct tensor *tensor = bind_test_tensor(L, index);
  if (!tensor || !tensor->storage) {
    bind_raise_bad_tensor(L, index, call, what);
  }
  return tensor;
}

// Pushes a tensor that has no storage yet.
struct tensor *bind_push_unallocated(lua_State *L);
// Pushes a new tensor, whose elements are not set.
struct tensor *bind_push_tensor(lua_State *L, const struct device *device,
                                const struct layout *layout, const char *call);

// Reads a number or a list into the layout's shape. If `inferred` is not NULL, one length may be
// -1. That length is read as 1, and the index of its dimension, from 0, is stored in `*inferred`,
// which the caller must have set to -1.
void bind_check_shape(lua_State *L, int index, struct layout *layout, int *inferred,
                      const char *call);
struct scalar bind_check_scalar(lua_State *L, int index, const char *call, const char *what);
// The same for an element, which in a tensor of bool is also true or false.
struct scalar bind_check_element(lua_State *L, int index, enum dtype dtype, const char *call,
                                 const char *what);
void bind_push_element(lua_State *L, enum dtype dtype, struct scalar value);

// Returns the `self` of a method, and refuses any argument after the first `arguments`.
struct tensor *bind_check_self(lua_State *L, const char *call, int arguments);
// Returns the tensor at argument 2. It must have as many elements as `tensor`, and also the same
// shape if both have several dimensions.
const struct tensor *bind_check_operand(lua_State *L, const struct tensor *tensor, bool same_dtype,
                                        const char *call);
// Reads a dimension, which counts from 1, or from the last one if it is negative. Returns it from
// 0.
int bind_check_dimension(lua_State *L, int index, const struct tensor *tensor, const char *call);

struct tensor *bind_push_copy(lua_State *L, const struct tensor *source,
                              const struct device *device, enum dtype dtype, const char *call);
// Returns the tensor itself if it is on the CPU. Otherwise returns a copy on the CPU, which stays
// on the stack.
const struct tensor *bind_on_host(lua_State *L, const struct tensor *tensor, const char *call);

// Returns the device that is named at `index`. If `index` is 0, returns this rank's device.
const struct device *bind_check_device(lua_State *L, int index, const char *call);

bool bind_uses_accelerator(void);
// Waits for this rank's accelerator, if it has used one.
void bind_synchronize(lua_State *L, const char *call);
// Pushes a name like "cuda:1" or "cpu".
void bind_push_device_name(lua_State *L, const struct device *device);

// Calls tensor_compute and returns its result, or raises its error.
struct scalar bind_compute(lua_State *L, struct tensor *target, const struct tensor *source,
                           struct computation computation, const char *call);
// If `target` is on the CPU and `source` is not, waits for the calls in flight, which may raise an
// error.
void bind_await_source(lua_State *L, const struct tensor *target, const struct tensor *source);
