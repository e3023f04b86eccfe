// Makes the calls on a team's communicator.
#include "backend/cpu_library/team.h"

#include <stdlib.h>

#include "backend/compose.h"
#include "backend/translate.h"
#include "base/clock.h"
#include "base/thread.h"
#include "compute/kernels/kernels.h"

// How long a team that was cancelled while connecting goes on listening. Closing a listener resets
// the connections that it has not accepted yet, and Gloo ends a process whose connection is reset
// just as it is being set up. A peer that comes later than this is simply refused.
#define LINGER (250 * CLOCK_MILLISECOND)
// With this many teams closing in the background, the caller closes the next one itself. That
// bounds the threads and the descriptors that they hold.
#define CLOSING_LIMIT 32

static atomic_int abandoned_calls; // the blocking calls of freed teams that may still be running
static atomic_int closing_teams;
static atomic_int all_pairs;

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
  team->has_pair = memory_zeroed((size_t)size + 1, sizeof *team->has_pair);
  team->lacks_pair = memory_zeroed((size_t)size + 1, sizeof *team->lacks_pair);
  team->point_to_point = (struct point_to_point){adapter->pairs, NULL, size, team->members.member};
  return team;
}

static void destroy(struct team *team) {
  if (team->handle) {
    team->adapter->close(team->handle);
  }
  encryption_free(team->encryption);
  free((void *)team->members.world_ranks);
  free(team->gate_members);
  free(team->addresses);
  free(team->pieces);
  free(team->has_pair);
  free(team->lacks_pair);
  buffer_free(&team->known_routes);
  free(team);
}

// Closing a pair takes milliseconds, since it waits for the library's own thread.
static void *close_pairs(void *argument) {
  struct team *team = argument;
  if (team->awaits_peers) {
    struct timespec left = clock_timespec(LINGER);
    while (nanosleep(&left, &left) != 0) {
    }
  }
  if (atomic_load(&team->blocking_call.running)) {
    team->adapter->pairs->disconnect(team->handle);
  }
  blocking_call_join(&team->blocking_call);
  if (team->is_abandoned) {
    atomic_fetch_sub(&abandoned_calls, 1);
  }
  destroy(team);
  atomic_fetch_sub(&closing_teams, 1);
  return NULL;
}

void team_free(struct team *team) {
  if (!team) {
    return;
  }
  atomic_fetch_sub(&all_pairs, team->pair_count);
  team->is_abandoned = atomic_load(&team->blocking_call.running);
  atomic_fetch_add(&abandoned_calls, team->is_abandoned);
  if (team->adapter->pairs && team->handle) {
    struct error error;
    if (atomic_fetch_add(&closing_teams, 1) >= CLOSING_LIMIT ||
        !thread_start(close_pairs, team, &error)) {
      close_pairs(team);
    }
  } else if (!team->is_abandoned) {
    destroy(team);
  }
}

int team_count_all_pairs(void) { return atomic_load(&all_pairs); }

bool team_finish_all(void) { return atomic_load(&abandoned_calls) == 0; }

// A team of one needs no library.
static void start(struct team *team, bool (*body)(void *, struct error *)) {
  team->blocking_call.succeeded = true;
  if (team->members.size > 1) {
    blocking_call_start(&team->blocking_call, body, team);
  }
}

bool team_offers_address(const struct team *team, int peer) {
  if (team->adapter->pairs) {
    return team->lacks_pair[peer];
  }
  return team->adapter->make_id && !team->has_connected && team->members.member == 0 && peer == 0;
}

char *team_own_address(const struct team *team, int peer) {
  return team->addresses + (size_t)peer * team->adapter->address_bytes;
}

char *team_peer_address(const struct team *team, int peer) {
  return team_own_address(team, team->members.size + peer);
}

static bool run_open(void *argument, struct error *error) {
  struct team *team = argument;
  const struct cpu_library_adapter *adapter = team->adapter;
  bool ok = true;
  for (int peer = 0; ok && peer < team->members.size; peer++) {
    if (team_offers_address(team, peer)) {
      char *address = team_own_address(team, peer);
      ok = adapter->pairs ? adapter->pairs->listen(team->handle, peer, address, error)
                          : adapter->make_id(address, error);
    }
  }
  return ok;
}

// Both ends of a pair come to it at the same `turn`, and no member has two pairs in one turn. So
// the members never wait for each other in a cycle, or in a chain round the whole ring.
static bool connect_pairs(struct team *team, struct error *error) {
  bool ok = true;
  for (int turn = 1; ok && turn < 2 * team->members.size; turn++) {
    int peer = team->members.member ^ turn;
    if (peer < team->members.size && team->lacks_pair[peer]) {
      ok = team->adapter->pairs->connect(team->handle, peer, team_peer_address(team, peer), error);
    }
  }
  return ok;
}

static bool run_connect(void *argument, struct error *error) {
  struct team *team = argument;
  if (team->adapter->pairs) {
    return connect_pairs(team, error);
  }
  return team->adapter->connect(team->handle, team_peer_address(team, 0), error);
}

void team_open(struct team *team) {
  if (!team->handle && team->members.size > 1) {
    team->handle = team->adapter->create(&team->members);
    team->point_to_point.communicator = team->handle;
  }
  start(team, run_open);
}

void team_connect(struct team *team) { start(team, run_connect); }

void team_note_connected(struct team *team) {
  team->has_connected = true;
  team->awaits_peers = false;
  for (int peer = 0; peer < team->members.size; peer++) {
    if (team->lacks_pair[peer]) {
      team->has_pair[peer] = true;
      team->pair_count++;
      atomic_fetch_add(&all_pairs, 1);
    }
  }
}

static void combine(enum dtype dtype, enum op op, void *output, const void *first,
                    const void *second, size_t count) {
  kernels_reduce(&(struct reduction){dtype, op, output, (const void *[]){first, second}, 2,
                                     count * dtype_size(dtype)});
}

// A library's own collectives are called in chunks whose counts fit in an int.
static bool run_collective(void *context, const struct operation *whole, struct error *error) {
  const struct team *team = context;
  if (team->adapter->pairs) {
    return point_to_point_run(&team->point_to_point, whole, combine, error);
  }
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
  if (team->adapter->pairs) {
    return point_to_point_exchange(&team->point_to_point, input, output, pieces, error);
  }
  return team->adapter->exchange(team->handle, input, output, pieces, error);
}

// An 8-bit real is too coarse to be rounded at every step.
static bool reduces_with_our_kernels(enum pattern pattern, enum dtype dtype, enum op op) {
  return pattern != PATTERN_REDUCE_SCATTER && op != OP_AVG && !dtype_is_f8(dtype);
}

static compose_reduces *reductions_of(const struct team *team) {
  return team->adapter->reduces ? team->adapter->reduces : reduces_with_our_kernels;
}

// Sets the team's method, operation and pieces.
static void describe(struct team *team, const struct transfer *transfer) {
  struct transfer asked = *transfer;
  size_t size = (size_t)team->members.size;
  bool gathers = asked.pattern == PATTERN_ALL_GATHER;
  // An all_gather that is too large for one call becomes sends and receives.
  if (gathers && !asked.pieces && !team->adapter->pairs &&
      asked.part * size > CPU_LIBRARY_CALL_BYTES) {
    for (size_t i = 0; i < size; i++) {
      team->pieces[i] = (struct piece){0, asked.part, i * asked.part, asked.part};
    }
    asked.pieces = team->pieces;
  }
  if (!translate_transfer(&asked, (int)size, team->members.member, &team->operation,
                          team->pieces)) {
    team->method = TEAM_COLLECTIVE;
  } else if (gathers && asked.pieces && team->adapter->pairs) {
    team->method = TEAM_UNEVEN_ALL_GATHER;
    memcpy(team->pieces, asked.pieces, size * sizeof *team->pieces);
  } else {
    team->method = TEAM_EXCHANGE;
  }
}

// The size of the whole result of a collective, which is the same on all members.
static size_t result_bytes(const struct team *team) {
  const struct operation *operation = &team->operation;
  if (team->method == TEAM_UNEVEN_ALL_GATHER) {
    const struct piece *last = &team->pieces[team->members.size - 1];
    return last->receive_offset + last->receive_bytes;
  }
  size_t parts = operation->pattern == PATTERN_ALL_GATHER ? (size_t)team->members.size : 1;
  return parts * operation->count * dtype_size(operation->dtype);
}

static bool needs_all_pairs(const struct team *team) {
  return team->method == TEAM_COLLECTIVE &&
         compose_is_in_parts(reductions_of(team), &team->operation);
}

// Chooses the algorithm, and fills in `lacks_pair`. Returns whether any pair is lacking.
static bool plan_pairs(struct team *team) {
  const struct operation *operation = &team->operation;
  int size = team->members.size;
  bool *is_peer = team->lacks_pair;
  bool needs_all = needs_all_pairs(team);
  for (int peer = 0; peer < size; peer++) {
    const struct piece *piece = &team->pieces[peer];
    if (team->method == TEAM_EXCHANGE) {
      is_peer[peer] = piece->send_bytes > 0 || piece->receive_bytes > 0;
    } else {
      is_peer[peer] = needs_all;
    }
  }
  if (team->method != TEAM_EXCHANGE) {
    team->point_to_point.uses_ring =
        point_to_point_prefers_ring(operation->pattern, size, result_bytes(team));
    point_to_point_mark_peers(&team->point_to_point, operation->pattern, operation->root, is_peer);
  }
  bool lacks_any = false;
  for (int peer = 0; peer < size; peer++) {
    team->lacks_pair[peer] = is_peer[peer] && !team->has_pair[peer] && peer != team->members.member;
    lacks_any |= team->lacks_pair[peer];
  }
  return lacks_any;
}

static uint64_t digest_of_call(const struct call *call) {
  uint64_t words[sizeof *call / sizeof(uint64_t)];
  memcpy(words, call, sizeof words);
  uint64_t digest = 0;
  for (size_t i = 0; i < LENGTH(words); i++) {
    digest = digest_add(digest, words[i]);
  }
  return digest;
}

bool team_prepare(struct team *team, const struct gate *gate, const struct transfer *transfer) {
  if (team->members.size == 0) {
    return false;
  }
  describe(team, transfer);
  team->divisor = gate->size;
  team->point_to_point.tag = gate->log_stream ? digest_of_call(&gate->call) : 0;
  encryption_free(team->encryption);
  team->encryption = NULL;
  if (transfer->is_encrypted) {
    team->encryption = encryption_new(gate, transfer);
  }
  return team->adapter->pairs ? plan_pairs(team) : !team->has_connected;
}

// A library that makes its own connections has only one route.
static size_t route_of(const struct team *team, const struct transfer *transfer) {
  if (!team->adapter->pairs) {
    return 0;
  }
  enum { OTHER_PAIRS, RING, ALL_PAIRS, SHAPES } shape = OTHER_PAIRS;
  if (needs_all_pairs(team)) {
    shape = ALL_PAIRS;
  } else if (team->method != TEAM_EXCHANGE && team->point_to_point.uses_ring) {
    shape = RING;
  }
  return ((size_t)transfer->root * (PATTERN_ALL_TO_ALL + 1) + transfer->pattern) * SHAPES + shape;
}

bool team_knows_route(const struct team *team, const struct transfer *transfer) {
  size_t route = route_of(team, transfer);
  return route / 8 < team->known_routes.length &&
         team->known_routes.data[route / 8] >> route % 8 & 1;
}

void team_note_route(struct team *team, const struct transfer *transfer) {
  size_t route = route_of(team, transfer);
  while (route / 8 >= team->known_routes.length) {
    buffer_append(&team->known_routes, "", 1);
  }
  ((unsigned char *)team->known_routes.data)[route / 8] |= 1U << route % 8;
}

static bool run_described(void *argument, struct error *error) {
  struct team *team = argument;
  const struct operation *operation = &team->operation;
  if (team->method == TEAM_COLLECTIVE) {
    struct composer composer = {.device = &device_cpu,
                                .size = team->members.size,
                                .member = team->members.member,
                                .divisor = team->divisor,
                                .reduces = reductions_of(team),
                                .context = team,
                                .run = run_collective,
                                .exchange = exchange};
    return compose_run(&composer, operation, error);
  }
  struct piece *own = &team->pieces[team->members.member];
  if (own->send_bytes > 0) {
    memmove((char *)operation->output + own->receive_offset,
            (const char *)operation->input + own->send_offset, own->send_bytes);
  }
  if (team->method == TEAM_UNEVEN_ALL_GATHER) {
    return point_to_point_all_gather(&team->point_to_point, operation->output, team->pieces, error);
  }
  own->send_bytes = own->receive_bytes = 0;
  return exchange(team, operation->input, operation->output, team->pieces, error);
}

// The ciphertext takes the algorithm that was chosen for the whole transfer, and so the same pairs.
static bool move_ciphertext(void *team, const struct transfer *transfer, struct error *error) {
  describe(team, transfer);
  return run_described(team, error);
}

static bool run_encrypted(void *argument, struct error *error) {
  struct team *team = argument;
  return encryption_run(team->encryption, move_ciphertext, team, error);
}

void team_run(struct team *team, struct gate *gate) {
  team->blocking_call.succeeded = true;
  if (team->members.size > 1 && (team->method != TEAM_COLLECTIVE || team->operation.count > 0)) {
    blocking_call_offer(&team->blocking_call, team->encryption ? run_encrypted : run_described,
                        team, gate);
  }
}

void team_cancel_run(struct team *team, const struct gate *gate) {
  if (team->adapter->pairs && team->handle) {
    team->adapter->pairs->abort(team->handle);
    blocking_call_join(&team->blocking_call);
  } else if (!blocking_call_wait(&team->blocking_call,
                                 clock_add(clock_now(), control.shared->grace))) {
    blocking_call_abort_process(gate);
  }
}
