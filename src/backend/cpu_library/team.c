// Makes the calls on a team's communicator, in chunks whose counts fit in an int.
#include "backend/cpu_library/team.h"

#include <stdlib.h>

#include "backend/compose.h"
#include "backend/translate.h"
#include "base/clock.h"
#include "compute/kernels/kernels.h"

static atomic_bool any_is_abandoned;

struct team *team_new(const struct cpu_library_adapter *adapter, const struct gate *gate,
                      int *gate_members, int size) {
  struct team *team = memory_zeroed(1, sizeof *team);
  int *world_ranks = memory_zeroed((size_t)size + 1, sizeof *world_ranks);
  team->adapter = adapter;
  team->gate_members = gate_members;
  team->members = (struct cpu_library_members){
      size, 0, world_ranks, digest_add(gate->key, (uint64_t)size), control.shared->address};
  for (int i = 0; i < size; i++) {
    world_ranks[i] = gate_rank(gate, gate_members[i])->rank;
    if (gate_members[i] == gate->member) {
      team->members.member = i;
    }
  }
  team->addresses = memory_zeroed(2 * (size_t)size * adapter->address_bytes + 1, 1);
  team->pieces = memory_zeroed((size_t)size + 1, sizeof *team->pieces);
  return team;
}

void team_free(struct team *team) {
  if (!team) {
    return;
  }
  if (atomic_load(&team->blocking_call.running)) {
    atomic_store(&any_is_abandoned, true);
    return;
  }
  if (team->handle) {
    team->adapter->close(team->handle);
  }
  free((void *)team->members.world_ranks);
  free(team->gate_members);
  free(team->addresses);
  free(team->pieces);
  free(team);
}

bool team_finish_all(void) { return !atomic_load(&any_is_abandoned); }

// A team of one needs no library.
static void start(struct team *team, bool (*body)(void *, struct error *)) {
  team->blocking_call.succeeded = true;
  if (team->members.size > 1) {
    blocking_call_start(&team->blocking_call, body, team);
  }
}

static char *received_addresses(const struct team *team) {
  return team->addresses + (size_t)team->members.size * team->adapter->address_bytes;
}

static bool run_open(void *argument, struct error *error) {
  struct team *team = argument;
  return team->adapter->open(&team->handle, &team->members, team->addresses, error);
}

static bool run_connect(void *argument, struct error *error) {
  struct team *team = argument;
  return team->adapter->connect(team->handle, received_addresses(team), error);
}

void team_open(struct team *team) { start(team, run_open); }
void team_connect(struct team *team) { start(team, run_connect); }

struct transfer team_describe_address_exchange(struct team *team, struct piece *pieces) {
  size_t each = team->adapter->address_bytes;
  size_t bytes = (size_t)team->members.size * each;
  for (int i = 0; i < team->members.size; i++) {
    pieces[team->gate_members[i]] =
        (struct piece){.receive_offset = (size_t)i * each,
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

static bool run_in_chunks(void *context, const struct operation *whole, struct error *error) {
  const struct team *team = context;
  size_t width = dtype_size(whole->dtype);
  bool ok = true;
  for (size_t done = 0; ok && done < whole->count; done += CPU_LIBRARY_CALL_BYTES / width) {
    struct operation part = *whole;
    part.input = (const char *)whole->input + done * width;
    part.output = (char *)whole->output + done * width;
    part.count = size_min(whole->count - done, CPU_LIBRARY_CALL_BYTES / width);
    ok = team->adapter->run(team->handle, &part, combine, error);
  }
  return ok;
}

static bool exchange(void *context, const char *input, char *output, const struct piece *pieces,
                     struct error *error) {
  const struct team *team = context;
  return team->adapter->exchange(team->handle, input, output, pieces, error);
}

static bool reduces_with_our_kernels(enum pattern pattern, enum dtype dtype, enum op op) {
  return pattern != PATTERN_REDUCE_SCATTER && op != OP_AVG;
}

static void copy_own_piece(struct team *team) {
  struct piece *own = &team->pieces[team->members.member];
  if (own->send_bytes > 0) {
    memmove((char *)team->operation.output + own->receive_offset,
            (const char *)team->operation.input + own->send_offset, own->send_bytes);
  }
  own->send_bytes = own->receive_bytes = 0;
}

static bool run(void *argument, struct error *error) {
  struct team *team = argument;
  const struct operation *operation = &team->operation;
  if (team->exchanges) {
    copy_own_piece(team);
    return exchange(team, operation->input, operation->output, team->pieces, error);
  }
  struct composer composer = {.device = &device_cpu,
                              .size = team->members.size,
                              .member = team->members.member,
                              .divisor = team->divisor,
                              .reduces = team->adapter->reduces ? team->adapter->reduces
                                                                : reduces_with_our_kernels,
                              .context = team,
                              .run = run_in_chunks,
                              .exchange = exchange};
  return compose_run(&composer, operation, error);
}

void team_run(struct team *team, const struct transfer *transfer, int divisor) {
  struct transfer asked = *transfer;
  size_t size = (size_t)team->members.size;
  // An all_gather that is too large for one call becomes sends and receives.
  if (asked.pattern == PATTERN_ALL_GATHER && !asked.pieces &&
      asked.part * size > CPU_LIBRARY_CALL_BYTES) {
    for (size_t i = 0; i < size; i++) {
      team->pieces[i] = (struct piece){0, asked.part, i * asked.part, asked.part};
    }
    asked.pieces = team->pieces;
  }
  struct operation *operation = &team->operation;
  team->exchanges =
      translate_transfer(&asked, (int)size, team->members.member, operation, team->pieces);
  team->divisor = divisor;
  team->blocking_call.succeeded = true;
  if (team->exchanges || operation->count > 0) {
    start(team, run);
  }
}

void team_abort(struct team *team) {
  if (team->adapter->abort && team->is_connected && team->handle) {
    team->adapter->abort(team->handle);
  }
}

void team_wait_after_abort(struct team *team) {
  if (!blocking_call_wait(&team->blocking_call, clock_add(clock_now(), control.shared->grace))) {
    blocking_call_abort_process();
  }
}
