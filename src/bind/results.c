// The results of a call.
#include "bind/results.h"

#include "bind/tensor.h"

// The value that changes nothing in a reduction.
static struct scalar identity_of(enum dtype dtype, enum op op) {
  if (op == OP_SUM || op == OP_PROD) {
    return scalar_real(op == OP_PROD);
  }
  if (dtype_is_real(dtype)) {
    return scalar_real(op == OP_MIN ? INFINITY : -INFINITY);
  }
  uint64_t least = dtype_is_signed(dtype) ? UINT64_C(1) << (8 * dtype_size(dtype) - 1) : 0;
  return scalar_integer(false, op == OP_MAX ? least : least - 1);
}

// A scan gathers every member's input, and each member reduces those that come before it, in their
// order.
static void reduce_prefix(lua_State *L, const struct request *request, struct tensor *prefix,
                          int rank) {
  const char *call = call_names[request->call.name];
  size_t count = (size_t)rank + (request->call.name == CALL_SCAN);
  if (count == 0) {
    struct scalar value = identity_of(prefix->layout.dtype, request->call.op);
    bind_compute(L, prefix, NULL, (struct computation){.kind = COMPUTE_FILL, .value = value}, call);
  }
  for (size_t member = 0; member < count; member++) {
    struct tensor input = {request->output->storage,
                           request->output->data + member * tensor_bytes(prefix), prefix->count,
                           prefix->layout};
    bind_compute(L, prefix, &input,
                 (struct computation){.kind = member ? COMPUTE_COMBINE : COMPUTE_CONVERT,
                                      .op = request->call.op},
                 call);
  }
}

void results_push_objects(lua_State *L, const struct request *request, int group_size, int decode) {
  int members = call_is_send(&request->call) ? 2 : group_size;
  lua_createtable(L, members, 0);
  size_t offset = 0;
  for (int i = 0; i < members; i++) {
    size_t length = request->receive_rows[i];
    if (length > 0 && decode) {
      lua_pushvalue(L, decode);
      lua_pushlightuserdata(L, request->output->data + offset);
      lua_pushnumber(L, (double)length);
      lua_call(L, 2, 1);
    } else {
      lua_pushlstring(L, length ? request->output->data + offset : "", length);
    }
    lua_rawseti(L, -2, i + 1);
    offset += length;
  }
}

static void push_first(lua_State *L, const struct work *work, int result, int group_size) {
  const struct request *request = &work->requests[0];
  if (work->returns_list) {
    lua_createtable(L, (int)request->output->count, 0);
    for (size_t i = 0; i < request->output->count; i++) {
      bind_push_scalar(L, element_load(DTYPE_F64, request->output->data, i));
      lua_rawseti(L, -2, (int)i + 1);
    }
  } else if (work->returns_number) {
    bind_push_scalar(L, scalar_real(work->number));
  } else if (work->returns_objects) {
    results_push_objects(L, request, group_size, 0);
  } else if (result) {
    lua_pushvalue(L, result);
  } else {
    lua_pushnil(L);
  }
}

int results_push(lua_State *L, const struct work *work, int result, int group_size) {
  const struct request *last = &work->requests[work->request_count > 1];
  if (work->prefix) {
    reduce_prefix(L, last, work->prefix, work->rank);
  }
  push_first(L, work, result, group_size);
  if (work->request_count > 0 && last->is_from_any) {
    lua_pushinteger(L, last->call.sender);
    return 2;
  }
  if (!work->returns_rows) {
    return 1;
  }
  lua_createtable(L, group_size, 0);
  for (int i = 0; i < group_size; i++) {
    lua_pushnumber(L, (double)(last->receive_rows ? last->receive_rows[i] : work->equal_rows));
    lua_rawseti(L, -2, i + 1);
  }
  return 2;
}
