// The C side of distrun.api.fast_path. Compiled Lua calls these functions through the FFI without
// leaving its trace, so they never touch the Lua state. They refuse every call that is not plain,
// which includes misuse, and the full path then makes the call or raises the error.
#include "bind/fast_path.h"

#include "backend/shm/fast_path.h"
#include "bind/group.h"
#include "bind/instrument.h"
#include "bind/tensor.h"
#include "core/engine.h"

#define REFUSED (-1)

// How many calls have been made here. Tests read it, since results cannot show which path ran.
static uint64_t calls_made;

// Returns the gate of the group's collectives, or NULL if the next call needs the full path. Only
// that path can look up the script's line, which the supervisor asks for through lookups_left.
SPECIALISED struct gate *usable_gate(const struct group_handle *handle) {
  struct group *group = bind_unrestricted_group(handle);
  if (!group || group->backend->is_cpu_library || instrument_is_on || !engine_is_idle() ||
      atomic_load_explicit(&control.self->last_call.lookups_left, memory_order_relaxed) > 0) {
    return NULL;
  }
  struct gate *gate = &group->collectives.gate;
  bool is_usable = gate->area && !gate->failure && !gate->is_multi_node && !gate->log_stream &&
                   gate->size <= FAST_PATH_MEMBERS;
  return is_usable ? gate : NULL;
}

SPECIALISED bool is_on_cpu(const struct tensor_handle *handle) {
  return handle && handle->tensor.storage && handle->tensor.storage->device == &device_cpu;
}

SPECIALISED bool run(struct gate *gate, const struct fast_path_call *job) {
  if (!fast_path_run(gate, job)) {
    return false;
  }
  last_call_begin(&control.self->last_call, &job->call, false);
  calls_made++;
  return true;
}

// The body of each fast_path_function but barrier. `name` and `pattern` are constants in each.
SPECIALISED int call(enum call_name name, enum pattern pattern, const struct group_handle *handle,
                     const struct tensor_handle *data, const struct tensor_handle *out,
                     int op_or_root) {
  struct gate *gate = usable_gate(handle);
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
  size_t output_count =
      pattern == PATTERN_ALL_GATHER || pattern == PATTERN_ALL_TO_ALL ? part * size : part;
  bool may_be_in_place = pattern == PATTERN_ALL_REDUCE || pattern == PATTERN_BROADCAST;
  bool is_valid_op_or_root;
  if (pattern == PATTERN_BROADCAST) {
    is_valid_op_or_root = op_or_root < gate->size;
  } else {
    is_valid_op_or_root = op_or_root != OP_AVG || dtype_is_real(dtype);
  }
  if (!is_valid_op_or_root || input->count == 0 || (cuts_input && rows % size != 0) ||
      output->count != output_count || output->layout.dtype != dtype ||
      (!(may_be_in_place && input->data == output->data) && tensor_overlaps(input, output))) {
    return REFUSED;
  }
  bool is_root = pattern == PATTERN_BROADCAST && op_or_root == gate->member;
  struct fast_path_call job = {
      .pattern = pattern,
      .call = {.name = (uint8_t)name,
               .dtype = (uint8_t)dtype,
               .op = pattern == PATTERN_BROADCAST ? 0 : (uint8_t)op_or_root,
               .root = pattern == PATTERN_BROADCAST ? op_or_root : 0,
               .count = input->count},
      .input = pattern == PATTERN_BROADCAST && !is_root ? NULL : input->data,
      .output = is_root ? NULL : output->data,
      .input_bytes = tensor_bytes(input),
      .part = part * dtype_size(dtype)};
  if (!run(gate, &job)) {
    return REFUSED;
  }
  return pattern == PATTERN_ALL_TO_ALL ? (int)(rows / size) : 0;
}

#define PARAMETERS                                                                                 \
  const struct group_handle *handle, const struct tensor_handle *data,                             \
      const struct tensor_handle *out, int op_or_root
#define FAST_PATH_CALLS(X)                                                                         \
  X(ALL_REDUCE, all_reduce)                                                                        \
  X(BROADCAST, broadcast)                                                                          \
  X(ALL_GATHER, all_gather) X(REDUCE_SCATTER, reduce_scatter) X(ALL_TO_ALL, all_to_all)

#define X(NAME, name)                                                                              \
  HOT static int name(PARAMETERS) {                                                                \
    return call(CALL_##NAME, PATTERN_##NAME, handle, data, out, op_or_root);                       \
  }
FAST_PATH_CALLS(X)
#undef X

HOT static int barrier(PARAMETERS) {
  if (bind_uses_accelerator()) { // the full path first waits for the device
    return REFUSED;
  }
  struct gate *gate = usable_gate(handle);
  if (!gate || !run(gate, &(struct fast_path_call){.call.name = CALL_BARRIER})) {
    return REFUSED;
  }
  return 0;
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

// Like group:size(), but compiled Lua can call it without leaving its trace. Returns 0 for a group
// that cannot use the fast path.
static int group_size(const struct group_handle *handle) {
  const struct group *group = bind_unrestricted_group(handle);
  return group ? group->size : 0;
}

static int count_calls(lua_State *L) {
  lua_pushnumber(L, (double)calls_made);
  return 1;
}

// Sets a field of the table on top of the stack to the bytes of a function's address.
static void set_address(lua_State *L, const char *key, void (*function)(void)) {
  lua_pushlstring(L, (const char *)&function, sizeof function);
  lua_setfield(L, -2, key);
}

void bind_open_fast_path(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"fast_path_calls", count_calls}, {0}});
  bind_push_section(L, "fast_path");
  for (size_t i = 0; i < LENGTH(functions); i++) {
    set_address(L, functions[i].name, (void (*)(void))functions[i].function);
  }
  set_address(L, "group_size", (void (*)(void))group_size);
}
