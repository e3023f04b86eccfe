// Calls on a library's communicator. What the libraries lack is composed here: averages,
// reduce_scatter, and counts that an int cannot hold.
#include "backend/host/team.h"

#include <stdlib.h>

#include "backend/translate.h"
#include "base/clock.h"
#include "core/kernels/kernels.h"
#include "device/cpu/heap.h"

static atomic_bool any_is_abandoned;

struct team *team_new(const struct host_adapter *adapter, const struct gate *gate, int *seats,
                      int size) {
  struct team *team = memory_zeroed(1, sizeof *team);
  int *world_ranks = memory_zeroed((size_t)size + 1, sizeof *world_ranks);
  team->adapter = adapter;
  team->seats = seats;
  team->members = (struct host_members){size, 0, world_ranks, digest_add(gate->key, (uint64_t)size),
                                        node.shared->address};
  for (int i = 0; i < size; i++) {
    world_ranks[i] = gate_rank(gate, seats[i])->rank;
    team->members.member = seats[i] == gate->member ? i : team->members.member;
  }
  team->addresses = memory_zeroed(2 * (size_t)size * adapter->address_bytes + 1, 1);
  team->pieces = memory_zeroed((size_t)size + 1, sizeof *team->pieces);
  return team;
}

void team_free(struct team *team) {
  if (team && atomic_load(&team->errand.running)) {
    atomic_store(&any_is_abandoned, true);
  } else if (team) {
    if (team->handle) {
      team->adapter->close(team->handle);
    }
    free((void *)team->members.world_ranks);
    free(team->seats);
    free(team->addresses);
    free(team->pieces);
    free(team);
  }
}

bool team_finish_all(void) { return !atomic_load(&any_is_abandoned); }

// A team of one needs no library.
static void start(struct team *team, bool (*body)(void *, struct problem *)) {
  team->errand.succeeded = true;
  if (team->members.size > 1) {
    errand_start(&team->errand, body, team);
  }
}

static char *received_addresses(const struct team *team) {
  return team->addresses + (size_t)team->members.size * team->adapter->address_bytes;
}

static bool run_open(void *argument, struct problem *problem) {
  struct team *team = argument;
  return team->adapter->open(&team->handle, &team->members, team->addresses, problem);
}

static bool run_connect(void *argument, struct problem *problem) {
  struct team *team = argument;
  return team->adapter->connect(team->handle, received_addresses(team), problem);
}

void team_open(struct team *team) { start(team, run_open); }
void team_connect(struct team *team) { start(team, run_connect); }

struct transfer team_describe_greeting(struct team *team, struct piece *pieces) {
  size_t each = team->adapter->address_bytes;
  size_t bytes = (size_t)team->members.size * each;
  for (int i = 0; i < team->members.size; i++) {
    pieces[team->seats[i]] = (struct piece){.receive_offset = (size_t)i * each,
                                            .receive_bytes = each,
                                            .remote_offset = (size_t)team->members.member * each};
  }
  return (struct transfer){.pattern = PATTERN_ALL_TO_ALL,
                           .input = {team->addresses, bytes, DEVICE_NOT_SHARED},
                           .output = {received_addresses(team), bytes, DEVICE_NOT_SHARED},
                           .pieces = pieces};
}

static void combine(enum dtype dtype, enum op op, void *output, const void *first,
                    const void *second, size_t count) {
  kernels_reduce(&(struct reduction){dtype, op, output, (const void *[]){first, second}, 2,
                                     count * dtype_size(dtype)});
}

SPECIALISED void divide(enum dtype dtype, void *data, size_t count, int divisor) {
  for (size_t i = 0; i < count; i++) {
    element_store(dtype, data, i,
                  element_finish(dtype, OP_AVG, element_load(dtype, data, i), divisor));
  }
}

static bool run_in_stretches(const struct team *team, struct problem *problem) {
  const struct operation *whole = &team->operation;
  size_t width = dtype_size(whole->dtype);
  bool takes_result = whole->pattern != PATTERN_REDUCE || whole->root == team->members.member;
  for (size_t done = 0; done < whole->count; done += HOST_CALL_BYTES / width) {
    struct operation part = *whole;
    part.input = (const char *)whole->input + done * width;
    part.output = (char *)whole->output + done * width;
    part.count = size_min(whole->count - done, HOST_CALL_BYTES / width);
    part.op = whole->op == OP_AVG ? OP_SUM : whole->op;
    if (!team->adapter->run(team->handle, &part, combine, problem)) {
      return false;
    }
    if (whole->op == OP_AVG && takes_result) {
      part.dtype == DTYPE_F32 ? divide(DTYPE_F32, part.output, part.count, team->divisor)
                              : divide(part.dtype, part.output, part.count, team->divisor);
    }
  }
  return true;
}

// Every member sends each other one its part, and reduces what it gets in rank order.
static bool run_reduce_scatter(const struct team *team, struct problem *problem) {
  const struct operation *operation = &team->operation;
  size_t part = operation->count * dtype_size(operation->dtype);
  int size = team->members.size;
  const void **inputs = memory_zeroed((size_t)size, sizeof *inputs);
  for (int i = 0; i < size; i++) {
    bool is_own = i == team->members.member;
    size_t offset = (size_t)i * part;
    team->pieces[i] = (struct piece){offset, is_own ? 0 : part, offset, is_own ? 0 : part};
    inputs[i] = (is_own ? (const char *)operation->input : team->scratch.data) + offset;
  }
  bool exchanged = team->adapter->exchange(team->handle, operation->input, team->scratch.data,
                                           team->pieces, problem);
  if (exchanged) {
    kernels_reduce(&(struct reduction){operation->dtype, operation->op, operation->output, inputs,
                                       size, part});
  }
  free(inputs);
  return exchanged;
}

static void copy_own_piece(struct team *team) {
  struct piece *own = &team->pieces[team->members.member];
  if (own->send_bytes > 0) {
    memmove((char *)team->operation.output + own->receive_offset,
            (const char *)team->operation.input + own->send_offset, own->send_bytes);
  }
  own->send_bytes = own->receive_bytes = 0;
}

static bool run(void *argument, struct problem *problem) {
  struct team *team = argument;
  const struct operation *operation = &team->operation;
  if (team->exchanges) {
    copy_own_piece(team);
    return team->adapter->exchange(team->handle, operation->input, operation->output, team->pieces,
                                   problem);
  }
  return operation->pattern == PATTERN_REDUCE_SCATTER ? run_reduce_scatter(team, problem)
                                                      : run_in_stretches(team, problem);
}

void team_run(struct team *team, const struct transfer *transfer, int divisor) {
  struct transfer asked = *transfer;
  size_t size = (size_t)team->members.size;
  if (asked.pattern == PATTERN_ALL_GATHER && !asked.pieces && asked.part * size > HOST_CALL_BYTES) {
    for (size_t i = 0; i < size; i++) {
      team->pieces[i] = (struct piece){0, asked.part, i * asked.part, asked.part};
    }
    asked.pieces = team->pieces;
  }
  struct operation *operation = &team->operation;
  team->exchanges =
      translate_transfer(&asked, (int)size, team->members.member, operation, team->pieces);
  team->divisor = divisor;
  team->errand.succeeded = true;
  if (!team->exchanges && operation->count == 0) {
    return;
  }
  bool lacks_output = asked.pattern == PATTERN_REDUCE && !asked.output.data;
  if ((lacks_output || asked.pattern == PATTERN_REDUCE_SCATTER) &&
      !heap_allocate(&team->scratch, asked.input.bytes, &team->errand.problem)) {
    team->errand.succeeded = false;
    return;
  }
  operation->output = lacks_output ? team->scratch.data : operation->output;
  start(team, run);
}

void team_tidy(struct team *team) {
  if (team->scratch.data) {
    heap_release(&team->scratch);
    team->scratch.data = NULL;
  }
}

// A peer may be inside a call that we have finished or not begun, so a connected team always
// aborts.
void team_abort(struct team *team, bool is_running) {
  if (team->adapter->abort && team->is_connected && team->handle) {
    team->adapter->abort(team->handle);
  }
  if (is_running && !errand_wait(&team->errand, clock_add(clock_now(), node.shared->grace))) {
    errand_give_up();
  }
  team_tidy(team);
}
