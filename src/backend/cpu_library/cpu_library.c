// The phases of a transfer through a blocking library for CPU memory. The library's calls are
// blocking calls (backend/blocking_call.h). backend/phases.h has the driver.
#include "backend/cpu_library/cpu_library.h"

#include <stdlib.h>

#include "backend/cpu_library/address_exchange.h"
#include "backend/cpu_library/hierarchical.h"
#include "backend/select.h"
#include "backend/shm/window.h"

// The flags of the gate's lines at a transfer's first synchronisation.
enum {
  FLAG_NOT_IN_HEAP = 1,        // the other ranks of the node cannot map this member's tensors
  FLAG_WHOLE_MUST_CONNECT = 2, // this member cannot run the transfer on the whole team yet
  FLAG_RAIL_MUST_CONNECT = 4,  // the same for its rail
  FLAG_NO_LIBRARY = 8,         // this member cannot use the library
};

// What lasts as long as the gate. Each team is NULL until a transfer needs it.
struct gate_state {
  struct hierarchical_plan plan;
  struct team *whole; // all members of the gate
  struct team *rail;  // our team in a hierarchical all_reduce
  // All members again, for objects. Their library may not be the one that moves tensors.
  struct team *objects;
  struct address_exchange address_exchange;
  struct transfer through_gate; // moves objects if a member has no library
};

struct transfer_state {
  struct phases_state phases; // must be the first member: the driver looks for it there
  struct team *team;          // NULL until the members have compared their calls
  bool must_connect;
};
_Static_assert(sizeof(struct transfer_state) <= sizeof((struct transfer *)0)->state,
               "the state must fit");

static struct gate_state *gate_state_of(const struct gate *gate) { return gate->cpu_library.state; }

static struct transfer_state *transfer_state_of(struct transfer *transfer) {
  return (struct transfer_state *)transfer->state;
}

static struct team *team_of(struct transfer *transfer) { return transfer_state_of(transfer)->team; }

static struct team *new_team_of_all(const struct cpu_library_adapter *adapter,
                                    const struct gate *gate) {
  int *all_members = memory_zeroed((size_t)gate->size, sizeof *all_members);
  for (int member = 0; member < gate->size; member++) {
    all_members[member] = member;
  }
  return team_new(adapter, gate, all_members, gate->size);
}

static void make_missing_teams(const struct cpu_library_adapter *adapter, const struct gate *gate,
                               const struct transfer *transfer) {
  struct gate_state *state = gate_state_of(gate);
  if (transfer->is_encrypted && !state->objects) {
    state->objects = new_team_of_all(adapter, gate);
  } else if (!transfer->is_encrypted && !state->whole) {
    int *rail_members;
    int rail_size;
    hierarchical_make_plan(&state->plan, gate, &rail_members, &rail_size);
    state->rail = team_new(adapter, gate, rail_members, rail_size);
    state->whole = new_team_of_all(adapter, gate);
  }
}

static struct team *team_of_all(const struct gate_state *state, const struct transfer *transfer) {
  return transfer->is_encrypted ? state->objects : state->whole;
}

static void free_teams(struct gate_state *state) {
  team_free(state->whole);
  team_free(state->rail);
  team_free(state->objects);
  free(state->plan.local_members);
  *state = (struct gate_state){0};
}

static void free_gate_state(void *state) {
  free_teams(state);
  free(state);
}

static void publish_input(struct gate *gate, const struct transfer *transfer, uint32_t flags,
                          const struct call *call) {
  hierarchical_share(gate, transfer->input);
  gate_publish(gate, flags, call);
}

static bool may_use_rails(const struct gate_state *state, const struct transfer *transfer) {
  return transfer->pattern == PATTERN_ALL_REDUCE && state->plan.rails > 0;
}

// Prepares each team that the members may choose. Returns the flags for our first line.
static uint32_t prepare_teams(const struct gate *gate, const struct transfer *transfer) {
  const struct gate_state *state = gate_state_of(gate);
  uint32_t flags = 0;
  if (transfer->input.heap_offset == DEVICE_NOT_SHARED ||
      transfer->output.heap_offset == DEVICE_NOT_SHARED) {
    flags |= FLAG_NOT_IN_HEAP;
  }
  if (team_prepare(team_of_all(state, transfer), gate, transfer)) {
    flags |= FLAG_WHOLE_MUST_CONNECT;
  }
  if (may_use_rails(state, transfer)) {
    struct transfer slice = hierarchical_describe_slice(&state->plan, transfer);
    if (team_prepare(state->rail, gate, &slice)) {
      flags |= FLAG_RAIL_MUST_CONNECT;
    }
  }
  return flags;
}

static bool has_passed_through_gate(struct gate *gate, struct transfer *transfer) {
  return backend_shm.poll(gate, &gate_state_of(gate)->through_gate) == PROGRESS_DONE;
}

static void cancel_through_gate(struct gate *gate, struct transfer *transfer) {
  backend_shm.cancel(gate, &gate_state_of(gate)->through_gate);
}

// Replaces the transfer's phases. What passes through the gate is encrypted on its way.
static void move_through_gate(struct gate *gate, struct transfer *transfer) {
  static const struct phase only = {.is_done = has_passed_through_gate,
                                    .cancel = cancel_through_gate};
  struct transfer *through_gate = &gate_state_of(gate)->through_gate;
  *through_gate = *transfer;
  through_gate->call = NULL;
  phases_switch(transfer, &only, 1);
  backend_shm.start(gate, through_gate);
}

// Every member chooses alike, since gate->flags is the union of all members' flags.
static void choose_team(struct gate *gate, struct transfer *transfer) {
  if (gate->flags & FLAG_NO_LIBRARY) {
    move_through_gate(gate, transfer);
    return;
  }
  const struct gate_state *state = gate_state_of(gate);
  bool uses_rails = may_use_rails(state, transfer) && !(gate->flags & FLAG_NOT_IN_HEAP);
  transfer_state_of(transfer)->team = uses_rails ? state->rail : team_of_all(state, transfer);
  transfer_state_of(transfer)->must_connect =
      gate->flags & (uses_rails ? FLAG_RAIL_MUST_CONNECT : FLAG_WHOLE_MUST_CONNECT);
}

static bool is_hierarchical(struct gate *gate, struct transfer *transfer) {
  return team_of(transfer) == gate_state_of(gate)->rail;
}

static bool must_connect(struct gate *gate, struct transfer *transfer) {
  return transfer_state_of(transfer)->must_connect;
}

static bool needs_turn(struct gate *gate, struct transfer *transfer) {
  return must_connect(gate, transfer) && team_of(transfer)->adapter->connects_in_turn;
}

static bool has_call_succeeded(struct gate *gate, struct transfer *transfer) {
  return blocking_call_has_succeeded(&team_of(transfer)->blocking_call, gate);
}

static void begin_open(struct gate *gate, struct transfer *transfer) {
  team_open(team_of(transfer));
}

static void begin_address_exchange(struct gate *gate, struct transfer *transfer) {
  team_of(transfer)->awaits_peers = true;
  address_exchange_start(&gate_state_of(gate)->address_exchange, gate, team_of(transfer));
}

static bool has_addresses(struct gate *gate, struct transfer *transfer) {
  return address_exchange_poll(&gate_state_of(gate)->address_exchange, gate);
}

static void cancel_address_exchange(struct gate *gate, struct transfer *transfer) {
  address_exchange_cancel(&gate_state_of(gate)->address_exchange, gate);
}

static void begin_connect(struct gate *gate, struct transfer *transfer) {
  team_connect(team_of(transfer));
}

static void finish_connect(struct gate *gate, struct transfer *transfer) {
  team_note_connected(team_of(transfer));
  launch_order_release(phases_turn(transfer));
  // The address exchange has overwritten the line that said where our input is.
  publish_input(gate, transfer, 0, NULL);
}

static void begin_run(struct gate *gate, struct transfer *transfer) {
  struct team *team = team_of(transfer);
  team->blocking_call.succeeded = true; // for a member that is on no rail, and so makes no call
  if (team->members.size == 0) {
    return;
  }
  if (is_hierarchical(gate, transfer)) {
    hierarchical_reduce(&gate_state_of(gate)->plan, gate, transfer);
  }
  if (!gate->failure) {
    team_run(team, gate);
  }
}

static void cancel_run(struct gate *gate, struct transfer *transfer) {
  team_cancel_run(team_of(transfer), gate);
}

static void publish_slice(struct gate *gate, struct transfer *transfer) {
  hierarchical_share(gate, transfer->output);
  gate_publish(gate, 0, NULL);
}

static void collect_slices(struct gate *gate, struct transfer *transfer) {
  hierarchical_collect(&gate_state_of(gate)->plan, gate, transfer);
}

// A hierarchical all_reduce reads the tensors of other ranks, so it is always checked first. So is
// a transfer whose parts are uneven or empty, since the peers that it needs depend on its sizes.
static bool may_be_unchecked(const struct gate *gate, const struct transfer *transfer) {
  return gate->log_stream && !transfer->is_encrypted && !transfer->pieces &&
         (transfer->input.bytes > 0 || transfer->output.bytes > 0 || transfer->part > 0) &&
         !may_use_rails(gate_state_of(gate), transfer);
}

static void publish_end(struct gate *gate, struct transfer *transfer) {
  if (may_be_unchecked(gate, transfer)) {
    team_note_route(team_of(transfer), transfer);
  }
  gate_publish(gate, 0, NULL);
}

static const struct phase phases[] = {
    // The members compare their calls.
    {.is_done = phases_has_passed_gate},
    {.begin = choose_team},
    // A team's first transfer makes its communicator. Later ones may add pairs to it.
    {.is_needed = needs_turn, .is_done = phases_has_turn},
    {.is_needed = must_connect, .begin = begin_open, .is_done = has_call_succeeded},
    {.is_needed = must_connect,
     .begin = begin_address_exchange,
     .is_done = has_addresses,
     .cancel = cancel_address_exchange},
    {.is_needed = must_connect, .begin = begin_connect, .is_done = has_call_succeeded},
    {.is_needed = must_connect, .begin = finish_connect, .is_done = phases_has_passed_gate},
    // The library moves the data.
    {.begin = begin_run, .is_done = has_call_succeeded, .cancel = cancel_run},
    // After a hierarchical all_reduce, the members of a node copy each other's slices.
    {.is_needed = is_hierarchical, .begin = publish_slice, .is_done = phases_has_passed_gate},
    {.is_needed = is_hierarchical, .begin = collect_slices},
    // The members meet once more.
    {.begin = publish_end, .is_done = phases_has_passed_gate},
};

static void skip_end(struct gate *gate, struct transfer *transfer) { gate_finish_unchecked(gate); }

static const struct phase unchecked_phases[] = {
    {.is_done = has_call_succeeded, .cancel = cancel_run},
    {.begin = skip_end},
};

static void start_unchecked(struct gate *gate, struct transfer *transfer) {
  transfer_state_of(transfer)->team = gate_state_of(gate)->whole;
  phases_switch(transfer, unchecked_phases, LENGTH(unchecked_phases));
  if (!gate_has_failed(gate)) {
    gate_skip(gate);
    team_run(team_of(transfer), gate);
  }
}

void cpu_library_start(const struct cpu_library_adapter *adapter, const struct error *error,
                       struct gate *gate, struct transfer *transfer) {
  phases_start(transfer, phases, LENGTH(phases));
  transfer_state_of(transfer)->team = NULL;
  if (!adapter && !transfer->is_encrypted) {
    gate_fail_here(gate, FAILURE_BACKEND, error->text);
    return;
  }
  if (!gate->cpu_library.state) {
    gate->cpu_library =
        (struct gate_library_state){memory_zeroed(1, sizeof(struct gate_state)), free_gate_state};
  }
  uint32_t flags = FLAG_NO_LIBRARY;
  if (adapter) {
    make_missing_teams(adapter, gate, transfer);
    flags = prepare_teams(gate, transfer);
  }
  if (transfer->call && gate_may_skip(gate) && may_be_unchecked(gate, transfer) &&
      team_knows_route(gate_state_of(gate)->whole, transfer)) {
    start_unchecked(gate, transfer);
  } else {
    publish_input(gate, transfer, flags, transfer->call);
  }
}

void cpu_library_cancel(struct gate *gate, struct transfer *transfer) {
  phases_cancel(gate, transfer);
  launch_order_release(phases_turn(transfer));
  // No transfer follows on a failed gate, and pairs with aborted messages must not stay open.
  const struct team *team = team_of(transfer);
  if (team && team->adapter->pairs) {
    free_teams(gate_state_of(gate));
  }
  window_close_ended();
}

int cpu_library_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]) {
  bytes[0] = GATE_LINE_PAYLOAD;
  bytes[1] = BACKEND_CARRIED_BYTES / (size_t)size;
  bytes[2] = POINT_TO_POINT_RING_BLOCK_BYTES * (size_t)size;
  bytes[3] = POINT_TO_POINT_SEGMENT_BYTES * (size_t)size;
  return 4;
}
