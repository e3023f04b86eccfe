// A transfer through a blocking library, which runs on a thread of its own. As on a device, it is
// entered only once every member is known to be there with the same call.
#include "backend/cpu_library/cpu_library.h"

#include <stdlib.h>

#include "backend/cpu_library/hierarchical.h"
#include "backend/launch_order.h"
#include "backend/select.h"
#include "backend/shm/window.h"

enum phase {
  PHASE_GATE,         // the members compare their calls
  PHASE_TAKING_TURNS, // these five only in a team's first transfer
  PHASE_OPENING,
  PHASE_GREETING,
  PHASE_CONNECTING,
  PHASE_CONNECTED,
  PHASE_RUNNING,
  PHASE_COLLECTING, // only in layers
  PHASE_CLOSING,    // so that any member that ends before this is known to have failed
};

enum { FLAG_NOT_IN_HEAP = 1 };

// What lasts as long as the gate.
struct site {
  struct hierarchical_plan plan;
  struct team *whole, *rail;
  struct transfer greeting;
  struct piece *greeting_pieces;
};

struct state {
  enum phase phase;
  struct team *team; // NULL until the gate is passed
  struct launch_lock_state turns;
};

static struct state *state_of(struct transfer *transfer) { return (struct state *)transfer->state; }

static void close_site(void *state) {
  struct site *site = state;
  team_free(site->whole);
  team_free(site->rail);
  free(site->plan.local_members);
  free(site->greeting_pieces);
  free(site);
}

static struct site *open_site(const struct cpu_library_adapter *adapter, const struct gate *gate) {
  struct site *site = memory_zeroed(1, sizeof *site);
  int *gate_members;
  int count;
  hierarchical_make_plan(&site->plan, gate, &gate_members, &count);
  site->rail = team_new(adapter, gate, gate_members, count);
  gate_members = memory_zeroed((size_t)gate->size, sizeof *gate_members);
  for (int member = 0; member < gate->size; member++) {
    gate_members[member] = member;
  }
  site->whole = team_new(adapter, gate, gate_members, gate->size);
  site->greeting_pieces = memory_zeroed((size_t)gate->size, sizeof *site->greeting_pieces);
  return site;
}

static void publish_input(struct gate *gate, const struct transfer *transfer,
                          const struct call *call) {
  bool in_heap = transfer->input.heap_offset != DEVICE_NOT_SHARED &&
                 transfer->output.heap_offset != DEVICE_NOT_SHARED;
  hierarchical_share(gate, transfer->input);
  gate_publish(gate, in_heap ? 0 : FLAG_NOT_IN_HEAP, call);
}

void cpu_library_start(const struct cpu_library_adapter *adapter, const struct error *error,
                       struct gate *gate, struct transfer *transfer) {
  *state_of(transfer) = (struct state){PHASE_GATE, NULL};
  if (!adapter) {
    gate_fail_here(gate, FAILURE_BACKEND, error->text);
    return;
  }
  if (!gate->host.state) {
    gate->host = (struct gate_extra){open_site(adapter, gate), close_site};
  }
  publish_input(gate, transfer, transfer->call);
}

static bool has_passed(struct gate *gate, struct state *state, struct site *site) {
  switch (state->phase) {
  case PHASE_TAKING_TURNS:
    return !state->team->adapter->connects_under_launch_lock ||
           launch_lock_acquire(gate, &state->turns);
  case PHASE_OPENING:
  case PHASE_CONNECTING:
  case PHASE_RUNNING:
    return blocking_call_has_succeeded(&state->team->blocking_call, gate);
  case PHASE_GREETING:
    return backend_shm.poll(gate, &site->greeting) == PROGRESS_DONE;
  default:
    return gate_poll(gate);
  }
}

static void greet(struct gate *gate, struct site *site, struct team *team) {
  memset(site->greeting_pieces, 0, (size_t)gate->size * sizeof *site->greeting_pieces);
  site->greeting = team_describe_address_exchange(team, site->greeting_pieces);
  backend_shm.start(gate, &site->greeting);
}

static void run(struct gate *gate, const struct transfer *transfer, const struct site *site,
                struct team *team) {
  team->blocking_call.succeeded = true;
  if (team == site->whole) {
    team_run(team, transfer, gate->size);
  } else if (team->members.size > 0) {
    struct transfer slice = hierarchical_reduce(&site->plan, gate, transfer);
    if (!gate->failure) {
      team_run(team, &slice, gate->size);
    }
  }
}

static void begin_next_phase(struct gate *gate, struct transfer *transfer, struct site *site) {
  struct state *state = state_of(transfer);
  enum phase next = state->phase + 1;
  if (state->phase == PHASE_GATE) {
    bool has_layers = transfer->pattern == PATTERN_ALL_REDUCE && site->plan.rails > 0 &&
                      !(gate->flags & FLAG_NOT_IN_HEAP);
    state->team = has_layers ? site->rail : site->whole;
    next = state->team->is_connected ? PHASE_RUNNING : next;
  }
  struct team *team = state->team;
  state->phase = next == PHASE_COLLECTING && team == site->whole ? PHASE_CLOSING : next;
  switch (state->phase) {
  case PHASE_TAKING_TURNS:
    break;
  case PHASE_OPENING:
    team_open(team);
    break;
  case PHASE_GREETING:
    greet(gate, site, team);
    break;
  case PHASE_CONNECTING:
    team_connect(team);
    break;
  case PHASE_CONNECTED: // the greeting has taken the place of our offer
    team->is_connected = true;
    launch_lock_release(gate, gate->member);
    publish_input(gate, transfer, NULL);
    break;
  case PHASE_RUNNING:
    run(gate, transfer, site, team);
    break;
  case PHASE_COLLECTING:
    hierarchical_share(gate, transfer->output);
    gate_publish(gate, 0, NULL);
    break;
  default:
    if (team == site->rail) {
      hierarchical_collect(&site->plan, gate, transfer);
    }
    if (!gate->failure) {
      gate_publish(gate, 0, NULL);
    }
  }
}

enum progress cpu_library_poll(struct gate *gate, struct transfer *transfer) {
  struct state *state = state_of(transfer);
  enum progress progress = PROGRESS_NONE;
  uint32_t sync_seq = gate->sync_seq;
  while (progress != PROGRESS_DONE && !gate->failure && has_passed(gate, state, gate->host.state)) {
    progress = state->phase == PHASE_CLOSING ? PROGRESS_DONE : PROGRESS_SOME;
    if (progress != PROGRESS_DONE) {
      begin_next_phase(gate, transfer, gate->host.state);
    }
  }
  gate->busy = progress != PROGRESS_DONE && !gate->waiting;
  return progress == PROGRESS_NONE && gate->sync_seq != sync_seq ? PROGRESS_SOME : progress;
}

void cpu_library_cancel(struct gate *gate, struct transfer *transfer) {
  struct state *state = state_of(transfer);
  struct site *site = gate->host.state;
  if (state->phase == PHASE_GREETING) {
    backend_shm.cancel(gate, &site->greeting);
  }
  if (state->team) {
    team_abort(state->team, state->phase == PHASE_RUNNING);
  }
  launch_lock_release_all(gate);
  window_close_ended();
  gate->busy = false;
}

int cpu_library_thresholds(int size, size_t bytes[BACKEND_THRESHOLD_LIMIT]) {
  bytes[0] = GATE_LINE_PAYLOAD;
  bytes[1] = BACKEND_CARRIED_BYTES / (size_t)size;
  return 2;
}
