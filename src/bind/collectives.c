// The collectives on tensors. Each one checks its arguments, fills in a request, and runs it. Each
// is bound twice, as a method of a group and as a function on the world, with no Lua code in
// between.
#include "bind/async_work.h"
#include "bind/options.h"
#include "bind/tensor.h"

struct invocation {
  lua_State *L;
  const char *name;
  int first; // the stack index of the first argument after the group
  struct options options;
  struct work *work;
  const struct group *group;
};

struct collective {
  const char *name;
  enum call_name call;
  int arguments;    // how many come before the options
  unsigned options; // which are allowed, besides async and timeout
  // Fills in the request. For sends and receives `request` is NULL, and the function adds its own.
  void (*prepare)(struct invocation *call, struct request *request);
};

static int check_member(const struct invocation *call, int index, const char *what) {
  return (int)bind_check_whole(call->L, index, 0, (size_t)call->group->size - 1, call->name, what);
}

// Reads the option `root` into the request, and returns whether this rank is the root.
static bool read_root(const struct invocation *call, struct request *request) {
  int at = call->options.at[OPTION_ROOT];
  request->call.root = at ? check_member(call, at, "root") : 0;
  return request->call.root == call->group->rank;
}

static void read_op(const struct invocation *call, struct request *request) {
  int at = call->options.at[OPTION_OP];
  request->call.op = at ? options_op(call->L, at, call->name) : OP_SUM;
  if (request->call.op == OP_AVG && !dtype_is_real(request->call.dtype)) {
    bind_raise(call->L, "%s: avg is not defined for %s; use sum, or convert with :to()", call->name,
               dtype_names[request->call.dtype]);
  }
}

static void describe_data(struct request *request, const struct tensor *tensor) {
  request->call.dtype = (uint8_t)tensor->layout.dtype;
  request->call.count = tensor->count;
  request->device = tensor->storage->device;
  request->call.on_accelerator = request->device != &device_cpu;
}

static struct tensor *read_data(const struct invocation *call, struct request *request, int index) {
  struct tensor *tensor = bind_check_tensor(call->L, index, call->name, "the data");
  describe_data(request, tensor);
  return tensor;
}

static size_t rows_for_each(const struct invocation *call, const struct tensor *tensor) {
  size_t rows = layout_rows(&tensor->layout);
  if (rows % (size_t)call->group->size != 0) {
    bind_raise(call->L, "%s: %zu rows do not divide equally among %d ranks", call->name, rows,
               call->group->size);
  }
  return rows / (size_t)call->group->size;
}

// Returns an array that has the value `rows` for each member. Its userdata stays on the stack.
static size_t *push_rows(const struct invocation *call, size_t rows) {
  size_t *list = lua_newuserdata(call->L, (size_t)call->group->size * sizeof *list);
  for (int i = 0; i < call->group->size; i++) {
    list[i] = rows;
  }
  return list;
}

static size_t *read_counts(const struct invocation *call, int index, const char *what,
                           size_t *total) {
  lua_State *L = call->L;
  if (!lua_istable(L, index) || lua_objlen(L, index) != (size_t)call->group->size) {
    bind_raise(L, "%s: %s must be a list with a count for each of the %d ranks", call->name, what,
               call->group->size);
  }
  size_t *rows = push_rows(call, 0);
  *total = 0;
  for (int i = 0; i < call->group->size; i++) {
    lua_rawgeti(L, index, i + 1);
    rows[i] = bind_check_whole(L, -1, 0, BIND_WHOLE_LIMIT, call->name, "a count");
    *total = size_min(*total + rows[i], 2 * BIND_WHOLE_LIMIT);
    lua_pop(L, 1);
  }
  return rows;
}

// Makes the option `out`, or else a new tensor, the request's output and the call's result.
// `layout` is NULL if it is known only after the size exchange.
static void provide_output(const struct invocation *call, struct request *request,
                           const struct layout *layout) {
  lua_State *L = call->L;
  int at = call->options.at[OPTION_OUT];
  struct tensor *output;
  if (at) {
    output = bind_check_tensor(L, at, call->name, "out");
  } else if (layout) {
    output = bind_push_tensor(L, request->device, layout, call->name);
  } else {
    output = bind_push_unallocated(L);
  }
  size_t count;
  if (at && layout &&
      (!layout_count(layout, &count) || count != output->count ||
       layout->dtype != output->layout.dtype)) {
    bind_raise(L, "%s: out is %s of shape %s, but the result is %s of shape %s", call->name,
               dtype_names[output->layout.dtype], layout_shape_text(&output->layout).text,
               dtype_names[layout->dtype], layout_shape_text(layout).text);
  }
  if (at && request->input && output->storage->device != request->device) {
    bind_raise(L, "%s: out is on %s, but the data is on %s", call->name,
               output->storage->device->type, request->device->type);
  }
  request->output = output;
  call->work->result = at ? at : lua_gettop(L);
}

// Other members read the input while we write the output. So the two may overlap only in the call's
// in-place form, in which the input starts `in_place` bytes after the start of the output. For any
// other overlap, this replaces the input with a copy.
static void copy_if_overlapping(const struct invocation *call, struct request *request,
                                const struct tensor *output, ptrdiff_t in_place) {
  const struct tensor *input = request->input;
  if (input && output->storage && tensor_overlaps(input, output) &&
      input->data - output->data != in_place) {
    struct tensor *copy = bind_push_tensor(call->L, request->device, &input->layout, call->name);
    struct error error;
    if (!tensor_copy(copy, input, &error)) {
      bind_raise(call->L, "%s: %s", call->name, error.text);
    }
    request->input = copy;
  }
}
#define NEVER_IN_PLACE PTRDIFF_MAX

// As in torch, a rank arrives at a barrier only after its device has finished all its work.
static void prepare_barrier(struct invocation *call, struct request *request) {
  if (!call->work->async) {
    bind_synchronize(call->L, call->name);
  }
}

// Also takes a number, as a tensor of one f64.
static inline struct tensor *read_data_or_number(const struct invocation *call,
                                                 struct request *request) {
  struct work *work = call->work;
  if (lua_type(call->L, call->first) != LUA_TNUMBER) {
    return read_data(call, request, call->first);
  }
  if (call->options.at[OPTION_OUT]) {
    bind_raise(call->L, "%s: the result for a number is no tensor, so out cannot be used",
               call->name);
  }
  work->number = lua_tonumber(call->L, call->first);
  work->returns_number = true;
  tensor_wrap(&work->scalar, &work->scalar_storage, &device_cpu,
              &(struct layout){.dtype = DTYPE_F64}, &work->number);
  describe_data(request, &work->scalar);
  return &work->scalar;
}

HOT static void prepare_reduce(struct invocation *call, struct request *request) {
  struct work *work = call->work;
  bool receives = request->call.name != CALL_REDUCE || read_root(call, request);
  struct tensor *input = read_data_or_number(call, request);
  read_op(call, request);
  request->input = input;
  request->output = input;
  work->result = call->first;
  if (call->options.at[OPTION_OUT]) {
    provide_output(call, request, &input->layout);
    copy_if_overlapping(call, request, request->output, 0);
  }
  if (!receives) {
    request->output = NULL;
  }
}

static void prepare_scan(struct invocation *call, struct request *request) {
  prepare_reduce(call, request);
  if (request->call.op == OP_AVG) {
    bind_raise(call->L, "%s: avg is not defined for a prefix; use sum", call->name);
  }
  call->work->prefix = request->output;
  call->work->rank = call->group->rank;
  struct layout all = {request->call.dtype, 2, {(size_t)call->group->size, request->input->count}};
  request->output = bind_push_tensor(call->L, request->device, &all, call->name);
}

static void prepare_broadcast(struct invocation *call, struct request *request) {
  struct tensor *tensor = read_data_or_number(call, request);
  if (read_root(call, request)) {
    request->input = tensor;
  } else {
    request->output = tensor;
  }
  call->work->result = call->first;
}

static void prepare_gather(struct invocation *call, struct request *request) {
  bool receives = request->call.name == CALL_ALL_GATHER || read_root(call, request);
  const struct tensor *input = read_data_or_number(call, request);
  call->work->returns_list = call->work->returns_number && receives;
  call->work->returns_number = false;
  request->input = input;
  size_t rows = layout_rows(&input->layout);
  size_t total = size_min(rows, BIND_WHOLE_LIMIT) * (size_t)call->group->size;
  size_t rows_before = rows * (size_t)call->group->rank;
  if (call->options.at[OPTION_COUNTS]) {
    size_t *counts = read_counts(call, call->options.at[OPTION_COUNTS], "counts", &total);
    if (counts[call->group->rank] != rows) {
      bind_raise(call->L, "%s: counts gives this rank %zu rows, but its tensor has %zu", call->name,
                 counts[call->group->rank], rows);
    }
    rows_before = 0;
    for (int i = 0; i < call->group->size; i++) {
      if (i < call->group->rank) {
        rows_before += counts[i];
      }
      request->call.counts_digest = digest_add(request->call.counts_digest, counts[i]);
    }
    request->receive_rows = counts;
    request->call.uneven = true;
    request->call.count = layout_row_elements(&input->layout);
  }
  if (receives) {
    struct layout layout = layout_with_rows(&input->layout, total);
    provide_output(call, request, &layout);
    size_t row_bytes = layout_row_elements(&layout) * dtype_size(layout.dtype);
    copy_if_overlapping(call, request, request->output, (ptrdiff_t)(rows_before * row_bytes));
  }
}

// Provides the output of a scatter or a reduce_scatter, which is this rank's part of the input.
static void provide_part(struct invocation *call, struct request *request) {
  struct layout part =
      layout_with_rows(&request->input->layout, rows_for_each(call, request->input));
  provide_output(call, request, &part);
  copy_if_overlapping(call, request, request->output,
                      -(ptrdiff_t)(tensor_bytes(request->output) * (size_t)call->group->rank));
}

static void prepare_scatter(struct invocation *call, struct request *request) {
  lua_State *L = call->L;
  if (read_root(call, request)) {
    request->input = bind_check_tensor(L, call->first, call->name, "the root's data");
    request->device = request->input->storage->device;
    provide_part(call, request);
  } else {
    if (!lua_isnil(L, call->first)) {
      bind_check_tensor(L, call->first, call->name, "the data");
    }
    // If the root's tensor is on the CPU, the size exchange changes this device to the CPU.
    request->device = bind_check_device(L, 0, call->name);
    provide_output(call, request, NULL);
  }
}

static void prepare_reduce_scatter(struct invocation *call, struct request *request) {
  request->input = read_data(call, request, call->first);
  read_op(call, request);
  provide_part(call, request);
}

static void prepare_all_to_all(struct invocation *call, struct request *request) {
  const struct tensor *input = read_data(call, request, call->first);
  request->input = input;
  int send_counts = call->options.at[OPTION_SEND_COUNTS];
  int recv_counts = call->options.at[OPTION_RECV_COUNTS];
  size_t rows = layout_rows(&input->layout);
  size_t total = rows;
  call->work->returns_rows = !recv_counts;
  call->work->equal_rows = send_counts ? 0 : rows_for_each(call, input);
  if (send_counts || recv_counts) {
    request->send_rows = send_counts ? read_counts(call, send_counts, "send_counts", &total)
                                     : push_rows(call, call->work->equal_rows);
    if (total != rows) {
      bind_raise(call->L, "%s: send_counts add up to %zu, but the tensor has %zu rows", call->name,
                 total, rows);
    }
    request->receive_rows = recv_counts ? read_counts(call, recv_counts, "recv_counts", &total)
                                        : push_rows(call, REQUEST_UNKNOWN_ROWS);
    request->call.uneven = true;
    request->call.count = layout_row_elements(&input->layout);
  }
  struct layout layout = layout_with_rows(&input->layout, total);
  provide_output(call, request, send_counts && !recv_counts ? NULL : &layout);
  copy_if_overlapping(call, request, request->output, NEVER_IN_PLACE);
}

// Returns NULL if the peer is dist.NONE.
static struct request *add_send(struct invocation *call, int at, bool receiving) {
  int peer = work_check_peer(call->L, call->work, at + 1, receiving, call->name);
  work_read_tag(call->L, call->work, call->options.at[OPTION_TAG], call->name);
  call->work->result = at;
  if (peer == WORK_NO_PEER) {
    if (!lua_isnil(call->L, at)) {
      bind_check_tensor(call->L, at, call->name, "the data");
    }
    return NULL;
  }
  struct request *request = work_add(call->L, call->work, CALL_SEND, peer, receiving, call->name);
  struct tensor *tensor = read_data(call, request, at);
  if (receiving) {
    request->output = tensor;
  } else {
    request->input = tensor;
  }
  return request;
}

static void prepare_send(struct invocation *call, struct request *none) {
  add_send(call, call->first, false);
}

static void prepare_recv(struct invocation *call, struct request *none) {
  add_send(call, call->first, true);
}

static void prepare_sendrecv(struct invocation *call, struct request *none) {
  struct request *send = add_send(call, call->first, false);
  const struct request *receive = add_send(call, call->first + 2, true);
  if (send && receive) {
    copy_if_overlapping(call, send, receive->output, NEVER_IN_PLACE);
  }
}

static const struct collective collectives[] = {
    {"barrier", CALL_BARRIER, 0, 0, prepare_barrier},
    {"all_reduce", CALL_ALL_REDUCE, 1, ALLOW(OP) | ALLOW(OUT), prepare_reduce},
    {"reduce", CALL_REDUCE, 1, ALLOW(OP) | ALLOW(OUT) | ALLOW(ROOT), prepare_reduce},
    {"broadcast", CALL_BROADCAST, 1, ALLOW(ROOT), prepare_broadcast},
    {"all_gather", CALL_ALL_GATHER, 1, ALLOW(OUT) | ALLOW(COUNTS), prepare_gather},
    {"gather", CALL_GATHER, 1, ALLOW(OUT) | ALLOW(COUNTS) | ALLOW(ROOT), prepare_gather},
    {"scatter", CALL_SCATTER, 1, ALLOW(OUT) | ALLOW(ROOT), prepare_scatter},
    {"reduce_scatter", CALL_REDUCE_SCATTER, 1, ALLOW(OP) | ALLOW(OUT), prepare_reduce_scatter},
    {"all_to_all", CALL_ALL_TO_ALL, 1, ALLOW(OUT) | ALLOW(SEND_COUNTS) | ALLOW(RECV_COUNTS),
     prepare_all_to_all},
    {"scan", CALL_SCAN, 1, ALLOW(OP) | ALLOW(OUT), prepare_scan},
    {"exscan", CALL_EXSCAN, 1, ALLOW(OP) | ALLOW(OUT), prepare_scan},
    {"send", CALL_SEND, 2, ALLOW(TAG), prepare_send},
    {"recv", CALL_SEND, 2, ALLOW(TAG), prepare_recv},
    {"sendrecv", CALL_SEND, 4, ALLOW(TAG), prepare_sendrecv},
};

static bool is_off_cpu(const struct request *request) {
  return request->device && request->device != &device_cpu;
}

static inline int invoke(lua_State *L, bool is_method) {
  const struct collective *collective = lua_touserdata(L, lua_upvalueindex(1));
  const char *name = collective->name;
  struct group_handle *handle = is_method ? bind_check_group(L, 1, name) : bind_world(L);
  struct invocation call = {.L = L, .name = name, .first = 1 + is_method, .group = handle->group};
  int options_at = call.first + collective->arguments;
  // Fill in missing arguments with nil. Otherwise a value that we push would be taken for one.
  if (lua_gettop(L) < options_at - 1) {
    lua_settop(L, options_at - 1);
  }
  options_read(L, options_at, collective->options | ALLOW(ASYNC) | ALLOW(TIMEOUT), name,
               &call.options);
  struct work blocking;
  if (call.options.at[OPTION_ASYNC] &&
      options_boolean(L, call.options.at[OPTION_ASYNC], name, "async")) {
    call.work = async_work_push(L);
  } else {
    work_clear(&blocking);
    call.work = &blocking;
  }
  work_begin(L, call.work, handle, call.options.at[OPTION_TIMEOUT], name);
  struct request *request = NULL;
  if (collective->call != CALL_SEND) {
    request = work_add(L, call.work, collective->call, -1, false, name);
  }
  collective->prepare(&call, request);
  const struct request *last = &call.work->requests[call.work->request_count > 1];
  const struct backend *backend = call.group->backend;
  if (call.work->request_count > 0 && (backend == &backend_shm || backend->is_cpu_library) &&
      (is_off_cpu(call.work->requests) || is_off_cpu(last))) {
    bind_raise(L, "%s: this group's backend, %s, moves only CPU tensors; see --device", name,
               backend->name);
  }
  if (call.work->async) {
    return async_work_start(L, call.work);
  }
  return work_run(L, call.work);
}

HOT static int invoke_on_group(lua_State *L) { return invoke(L, true); }
HOT static int invoke_on_world(lua_State *L) { return invoke(L, false); }

static void bind_all(lua_State *L, const char *section, lua_CFunction function) {
  bind_push_section(L, section);
  for (size_t i = 0; i < LENGTH(collectives); i++) {
    lua_pushlightuserdata(L, (void *)&collectives[i]);
    lua_pushcclosure(L, function, 1);
    lua_setfield(L, -2, collectives[i].name);
  }
  lua_pop(L, 1);
}

void bind_open_collectives(lua_State *L) {
  bind_all(L, "group_methods", invoke_on_group);
  bind_all(L, "world_functions", invoke_on_world);
}
