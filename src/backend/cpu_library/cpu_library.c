// The phases of a transfer through a blocking library for CPU memory. The library's calls run on a
// thread of their own. backend/phases.h has the driver.
#include "backend/cpu_library/cpu_library.h"

#include <stdlib.h>

#include "backend/cpu_library/hierarchical.h"
#include "backend/select.h"
#include "backend/shm/window.h"

// A flag of the gate's lines: the other ranks of the node cannot map this member's tensors.
enum { FLAG_NOT_IN_HEAP = 1 };

// What lasts as long as the gate.
struct gate_state {
  struct hierarchical_plan plan;
  struct team *whole; // all members of the gate
  struct team *rail;  // our team in a hierarchical all_reduce
  struct transfer address_exchange;
  struct piece *address_pieces;
};

struct transfer_state {
  struct phases_state phases; // must be the first member: the driver looks for it there
  struct team *team;          // NULL until the members have compared their calls
};
_Static_assert(sizeof(struct transfer_state) <= sizeof((struct transfer *)0)->state,
               "the state must fit");

static struct gate_state *gate_state_of(const struct gate *gate) { return gate->cpu_library.state; }

static struct transfer_state *transfer_state_of(struct transfer *transfer) {
  return (struct transfer_state *)transfer->state;
}

static struct team *team_of(struct transfer *transfer) { return transfer_state_of(transfer)->team; }

static struct gate_state *new_gate_state(const struct cpu_library_adapter *adapter,
                                         const struct gate *gate) {
  struct gate_state *state = memory_zeroed(1, sizeof *state);
  int *rail_members;
  int rail_size;
  hierarchical_make_plan(&state->plan, gate, &rail_members, &rail_size);
  state->rail = team_new(adapter, gate, rail_members, rail_size);
  int *all_members = memory_zeroed((size_t)gate->size, sizeof *all_members);
  for (int member = 0; member < gate->size; member++) {
    all_members[member] = member;
  }
  state->whole = team_new(adapter, gate, all_members, gate->size);
  state->address_pieces = memory_zeroed((size_t)gate->size, sizeof *state->address_pieces);
  return state;
}

static void free_gate_state(void *argument) {
  struct gate_state *state = argument;
  team_free(state->whole);
  team_free(state->rail);
  free(state->plan.local_members);
  free(state->address_pieces);
  free(state);
}

static void publish_input(struct gate *gate, const struct transfer *transfer,
                          const struct call *call) {
  bool in_heap = transfer->input.heap_offset != DEVICE_NOT_SHARED &&
                 transfer->output.heap_offset != DEVICE_NOT_SHARED;
  hierarchical_share(gate, transfer->input);
  gate_publish(gate, in_heap ? 0 : FLAG_NOT_IN_HEAP, call);
}

// Every member chooses alike, since gate->flags is the union of all members' flags.
static void choose_team(struct gate *gate, struct transfer *transfer) {
  const struct gate_state *state = gate_state_of(gate);
  bool uses_rails = transfer->pattern == PATTERN_ALL_REDUCE && state->plan.rails > 0 &&
                    !(gate->flags & FLAG_NOT_IN_HEAP);
  transfer_state_of(transfer)->team = uses_rails ? state->rail : state->whole;
}

static bool is_hierarchical(struct gate *gate, struct transfer *transfer) {
  return team_of(transfer) == gate_state_of(gate)->rail;
}

static bool must_connect(struct gate *gate, struct transfer *transfer) {
  return !team_of(transfer)->is_connected;
}

static bool must_lock(struct gate *gate, struct transfer *transfer) {
  return must_connect(gate, transfer) && team_of(transfer)->adapter->connects_under_launch_lock;
}

static bool has_call_succeeded(struct gate *gate, struct transfer *transfer) {
  return blocking_call_has_succeeded(&team_of(transfer)->blocking_call, gate);
}

static void begin_open(struct gate *gate, struct transfer *transfer) {
  team_open(team_of(transfer));
}

static void begin_address_exchange(struct gate *gate, struct transfer *transfer) {
  struct gate_state *state = gate_state_of(gate);
  memset(state->address_pieces, 0, (size_t)gate->size * sizeof *state->address_pieces);
  state->address_exchange =
      team_describe_address_exchange(team_of(transfer), state->address_pieces);
  backend_shm.start(gate, &state->address_exchange);
}

static bool has_addresses(struct gate *gate, struct transfer *transfer) {
  return backend_shm.poll(gate, &gate_state_of(gate)->address_exchange) == PROGRESS_DONE;
}

static void cancel_address_exchange(struct gate *gate, struct transfer *transfer) {
  backend_shm.cancel(gate, &gate_state_of(gate)->address_exchange);
}

static void begin_connect(struct gate *gate, struct transfer *transfer) {
  team_connect(team_of(transfer));
}

static void finish_connect(struct gate *gate, struct transfer *transfer) {
  team_of(transfer)->is_connected = true;
  launch_lock_release(gate, gate->member);
  // The address exchange has overwritten the line that said where our input is.
  publish_input(gate, transfer, NULL);
}

static void begin_run(struct gate *gate, struct transfer *transfer) {
  struct team *team = team_of(transfer);
  team->blocking_call.succeeded = true; // for a member that is on no rail, and so makes no call
  if (!is_hierarchical(gate, transfer)) {
    team_run(team, transfer, gate->size);
  } else if (team->members.size > 0) {
    struct transfer slice = hierarchical_reduce(&gate_state_of(gate)->plan, gate, transfer);
    if (!gate->failure) {
      team_run(team, &slice, gate->size);
    }
  }
}

static void cancel_run(struct gate *gate, struct transfer *transfer) {
  team_wait_after_abort(team_of(transfer));
}

static void publish_slice(struct gate *gate, struct transfer *transfer) {
  hierarchical_share(gate, transfer->output);
  gate_publish(gate, 0, NULL);
}

static void collect_slices(struct gate *gate, struct transfer *transfer) {
  hierarchical_collect(&gate_state_of(gate)->plan, gate, transfer);
}

static void publish_end(struct gate *gate, struct transfer *transfer) {
  gate_publish(gate, 0, NULL);
}

static const struct phase phases[] = {
    // The members compare their calls.
    {.is_done = phases_has_passed_gate},
    {.begin = choose_team},
    // A team's first transfer makes its communicator.
    {.is_needed = must_lock, .is_done = phases_has_launch_locks},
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

void cpu_library_start(const struct cpu_library_adapter *adapter, const struct error *error,
                       struct gate *gate, struct transfer *transfer) {
  phases_start(transfer, phases, LENGTH(phases));
  transfer_state_of(transfer)->team = NULL;
  if (!adapter) {
    gate_fail_here(gate, FAILURE_BACKEND, error->text);
    return;
  }
  if (!gate->cpu_library.state) {
    gate->cpu_library = (struct gate_library_state){new_gate_state(adapter, gate), free_gate_state};
  }
  publish_input(gate, transfer, transfer->call);
}

void cpu_library_cancel(struct gate *gate, struct transfer *transfer) {
  // Abort in every phase, since a peer may be inside a call that we have finished or not begun.
  if (team_of(transfer)) {
    team_abort(team_of(transfer));
  }
  phases_cancel(gate, transfer);
  window_close_ended();
}

int cpu_library_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]) {
  bytes[0] = GATE_LINE_PAYLOAD;
  bytes[1] = BACKEND_CARRIED_BYTES / (size_t)size;
  return 2;
}
