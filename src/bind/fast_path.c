// Small collectives through the FFI, for distrun.api.fast_path. Compiled Lua calls these without
// leaving its trace, so they never touch the Lua state. They refuse what the full call must see to,
// misuse included, by giving -1.
#include "bind/fast_path.h"

#include "backend/shm/fast_path.h"
#include "bind/group.h"
#include "bind/instrument.h"
#include "bind/tensor.h"
#include "core/engine.h"

#define REFUSED (-1)

SPECIALISED struct gate *open_gate(const struct group_handle *handle) {
  struct group *group = bind_unrestricted_group(handle);
  if (!group || group->backend->is_cpu_library || instrument_is_on || !engine_is_idle() ||
      atomic_load_explicit(&control.self->last_call.lookups_left, memory_order_relaxed) > 0) {
    return NULL;
  }
  struct gate *gate = &group->collectives.gate;
  return gate->area && !gate->failure && !gate->is_multi_node && gate->size <= FAST_PATH_MEMBERS
             ? gate
             : NULL;
}

SPECIALISED bool is_on_cpu(const struct tensor_handle *handle) {
  return handle && handle->tensor.storage && handle->tensor.storage->device == &device_cpu;
}

SPECIALISED bool run(struct gate *gate, const struct express *job) {
  if (!fast_path_run(gate, job)) {
    return false;
  }
  last_call_begin(&control.self->last_call, &job->call, false);
  return true;
}

// Gives the rows of one member's part of the input, times NODE_RANK_LIMIT, plus the last member.
SPECIALISED int call(enum call_name name, enum pattern pattern, const struct group_handle *handle,
                     const struct tensor_handle *data, const struct tensor_handle *out,
                     int choice) {
  struct gate *gate = open_gate(handle);
  if (!gate || !is_on_cpu(data) || !is_on_cpu(out) || data->tensor.count > 8 * KIB) {
    return REFUSED;
  }
  const struct tensor *input = &data->tensor;
  const struct tensor *output = &out->tensor;
  enum dtype dtype = input->layout.dtype;
  uint32_t size = (uint32_t)gate->size;
  bool cuts_input = pattern == PATTERN_REDUCE_SCATTER || pattern == PATTERN_ALL_TO_ALL;
  uint32_t rows = (uint32_t)layout_rows(&input->layout);
  size_t part = cuts_input ? (uint32_t)input->count / size : input->count;
  size_t result =
      pattern == PATTERN_ALL_GATHER || pattern == PATTERN_ALL_TO_ALL ? part * size : part;
  bool may_be_equal = pattern == PATTERN_ALL_REDUCE || pattern == PATTERN_BROADCAST;
  bool is_chosen =
      pattern == PATTERN_BROADCAST ? choice < gate->size : choice != OP_AVG || dtype_is_real(dtype);
  if (!is_chosen || input->count == 0 || (cuts_input && rows % size != 0) ||
      output->count != result || output->layout.dtype != dtype ||
      (!(may_be_equal && input->data == output->data) && tensor_overlaps(input, output))) {
    return REFUSED;
  }
  bool is_root = pattern == PATTERN_BROADCAST && choice == gate->member;
  struct express job = {.pattern = pattern,
                        .call = {.name = (uint8_t)name,
                                 .dtype = (uint8_t)dtype,
                                 .op = pattern == PATTERN_BROADCAST ? 0 : (uint8_t)choice,
                                 .root = pattern == PATTERN_BROADCAST ? choice : 0,
                                 .count = input->count},
                        .input = pattern == PATTERN_BROADCAST && !is_root ? NULL : input->data,
                        .output = is_root ? NULL : output->data,
                        .input_bytes = tensor_bytes(input),
                        .part = part * dtype_size(dtype)};
  return !run(gate, &job)                ? REFUSED
         : pattern == PATTERN_ALL_TO_ALL ? (int)(rows / size * NODE_RANK_LIMIT + size - 1)
                                         : 0;
}

#define PARAMETERS                                                                                 \
  const struct group_handle *handle, const struct tensor_handle *data,                             \
      const struct tensor_handle *out, int choice
#define FAST_PATH_CALLS(X)                                                                         \
  X(ALL_REDUCE, all_reduce)                                                                        \
  X(BROADCAST, broadcast)                                                                          \
  X(ALL_GATHER, all_gather) X(REDUCE_SCATTER, reduce_scatter) X(ALL_TO_ALL, all_to_all)

#define X(NAME, name)                                                                              \
  HOT static int name(PARAMETERS) {                                                                \
    return call(CALL_##NAME, PATTERN_##NAME, handle, data, out, choice);                           \
  }
FAST_PATH_CALLS(X)
#undef X

HOT static int barrier(PARAMETERS) {
  struct gate *gate = bind_uses_accelerator() ? NULL : open_gate(handle);
  return gate && run(gate, &(struct express){.call.name = CALL_BARRIER}) ? 0 : REFUSED;
}

static const struct {
  const char *name;
  fast_path_function *function;
} functions[] = {
#define X(NAME, name) {#name, name},
    X(BARRIER, barrier) FAST_PATH_CALLS(X)
#undef X
};

fast_path_function *fast_path_find(const char *name) {
  for (size_t i = 0; i < LENGTH(functions); i++) {
    if (strcmp(functions[i].name, name) == 0) {
      return functions[i].function;
    }
  }
  return NULL;
}

void bind_open_fast_path(lua_State *L) {
  bind_push_section(L, "fast_path");
  for (size_t i = 0; i < LENGTH(functions); i++) {
    lua_pushlstring(L, (const char *)&functions[i].function, sizeof functions[i].function);
    lua_setfield(L, -2, functions[i].name);
  }
}
