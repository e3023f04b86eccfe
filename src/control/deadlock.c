// Proves deadlocks, and traces timeouts to their origin, from the wait graph.
//
// In that graph, an edge runs from a blocked rank to each member of its gate that has not reached
// the same synchronisation. A rank needs all of those members, so a cycle never ends, provided that
// its ranks are really stuck and not merely unscheduled. A cycle is therefore proven only when each
// of its ranks has tried all its work from start to end since the cycle was first seen, and nothing
// has moved.
//
// A receive from any rank needs only one of its edges. It counts only if all of them stay within
// its cycle.
#include "control/deadlock.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/graph.h"
#include "control/rank_link.h"

// The state of a rank when a search first saw it in its current cycle.
struct baseline {
  uint64_t cycle_id; // equal for the ranks that were seen in one cycle together
  uint64_t version;  // these two are copied from the rank's wait_state
  uint64_t passes;
  int age; // how many later searches have found the cycle unchanged
};

// Both arrays have world_size entries.
static struct deadlock_wait *waits; // by slot
static struct baseline *baselines;  // by world rank
static int world_size;

static bool has_messages_in_flight(void) {
  rank_link_lock();
  bool has_delivered = rank_link_has_delivered_all();
  rank_link_unlock();
  return !has_delivered;
}

// A message that is still on its way to another node may end a wait there. So passes count only
// once all have arrived, and from then on the wait is a new one.
void deadlock_note_blocked(const struct gate *gate, struct rank_range any) {
  static bool had_messages_in_flight;
  struct wait_state *wait_state = &control.self->wait_state;
  bool was_in_flight = had_messages_in_flight;
  had_messages_in_flight = has_messages_in_flight();
  // A wait may pass to another gate though nothing has moved. That happens when a call on a device
  // fails, since it must then wait for the calls before it.
  if (gate->area && wait_state->gate != gate_area_offset(gate->area)) {
    deadlock_note_moving();
  }
  if (atomic_load(&wait_state->version) & 1) {
    if (!had_messages_in_flight && was_in_flight) {
      atomic_fetch_add(&wait_state->version, 2);
    } else if (!had_messages_in_flight) {
      atomic_fetch_add(&wait_state->passes, 1);
    }
  } else if (gate->waiting || gate->is_unchecked) {
    wait_state->gate = gate_area_offset(gate->area);
    wait_state->sequence = gate->sequence;
    wait_state->call = gate->call;
    wait_state->sync_seq = gate->sync_seq;
    wait_state->any = any;
    atomic_fetch_add(&wait_state->version, 1);
  }
}

void deadlock_note_moving(void) {
  struct wait_state *wait_state = &control.self->wait_state;
  if (atomic_load_explicit(&wait_state->version, memory_order_relaxed) & 1) {
    atomic_fetch_add(&wait_state->version, 1);
  }
}

void deadlock_note_timeout(const struct failure *timeout, uint64_t since) {
  if (!since || failure_has(timeout, FAILURE_ORIGINS, control.self->rank)) {
    return;
  }
  for (int rank = 0; rank < timeout->world_size; rank++) {
    if (failure_has(timeout, FAILURE_ORIGINS, rank)) {
      atomic_store(&control.self->last_timeout.origin, rank);
      atomic_store(&control.self->last_timeout.since, since);
      atomic_store(&control.self->last_timeout.until, clock_now());
      return;
    }
  }
}

static struct rank_slot *rank_at(int slot) { return &control.shared->ranks[slot]; }

static struct wait_state *wait_state_of(int slot) { return &rank_at(slot)->wait_state; }

static bool is_stopped(int slot) { return atomic_load(&rank_at(slot)->stopped_since) != 0; }

// A rank with nobody left to wait for waits for itself.
static void list_running(int slot, struct rank_range range, struct buffer *ranks) {
  size_t before = ranks->length;
  for (int i = 0; i < range.count && i < control.shared->world_size; i++) {
    int other = control_find_slot(range.first + (long long)i * range.step);
    if (other >= 0 && other != slot && atomic_load(&rank_at(other)->state) == RANK_RUNNING) {
      buffer_append(ranks, &rank_at(other)->rank, sizeof(int));
    }
  }
  if (ranks->length == before) {
    buffer_append(ranks, &rank_at(slot)->rank, sizeof(int));
  }
}

// Appends the world ranks that the rank in `slot` waits for. Returns the version of its wait state,
// or 0 if the rank is not blocked. A wait at a gate that has failed counts only with
// `even_if_failed`.
//
// A node does not know which members of a group have arrived on other nodes, so it leaves them out.
//
// Unless the caller holds the lock of the gate table, the gate's area may be reused meanwhile. That
// gives wrong edges for a rank that has just moved, which is good enough for a message but not for
// a proof.
static uint64_t list_absent(int slot, bool even_if_failed, struct buffer *absent) {
  struct wait_state *wait_state = wait_state_of(slot);
  uint64_t version = atomic_load(&wait_state->version);
  struct gate_area *area = gate_area_at(wait_state->gate);
  uint32_t sync_seq = wait_state->sync_seq;
  struct rank_range any = wait_state->any;
  atomic_thread_fence(memory_order_acquire);
  if (!control_is_local(slot) || !(version & 1) || atomic_load(&wait_state->version) != version ||
      atomic_load(&rank_at(slot)->state) != RANK_RUNNING) {
    return 0;
  }
  if (!even_if_failed && atomic_load(&area->failed_at)) {
    return version;
  }
  if (any.count > 0) {
    list_running(slot, any, absent);
    return version;
  }
  for (int member = 0; member < area->size; member++) {
    int member_slot = gate_area_members(area)[member].slot;
    if (member_slot >= 0 && member_slot < control.shared->world_size &&
        (area->is_channel || control_is_local(member_slot)) &&
        !gate_area_has_come_to(area, member, sync_seq)) {
      buffer_append(absent, &rank_at(member_slot)->rank, sizeof(int));
    }
  }
  return version;
}

uint64_t deadlock_list_awaited(int slot, struct buffer *awaited) {
  return list_absent(slot, false, awaited);
}

// The waits in a chain tend to time out all at once. So a rank whose own wait has just timed out
// still counts as blocked, until it has been free for as long as it was blocked since `since`.
static bool list_timed_out_on(int slot, uint64_t since, struct buffer *blockers) {
  const struct last_timeout *last_timeout = &rank_at(slot)->last_timeout;
  uint64_t until = atomic_load(&last_timeout->until);
  since = size_max(since, atomic_load(&last_timeout->since));
  if (until <= since || clock_now() - until >= until - since) {
    return false;
  }
  buffer_append(blockers, &(int){atomic_load(&last_timeout->origin)}, sizeof(int));
  return true;
}

// Appends the origins that the hub has found for the rank's current wait, if it has.
static bool list_known_origins(int slot, struct buffer *blockers) {
  struct wait_origins origins = wait_state_of(slot)->origins;
  size_t before = blockers->length;
  for (size_t i = 0; i < size_min((size_t)origins.count, LENGTH(origins.ranks)); i++) {
    if (origins.version == atomic_load(&wait_state_of(slot)->version) &&
        control_find_slot(origins.ranks[i]) >= 0) {
      buffer_append(blockers, &origins.ranks[i], sizeof(int));
    }
  }
  return blockers->length > before;
}

// Appends the world ranks that have blocked the rank in `slot` since the time `since`. Returns
// false if nobody is known to have, so that the rank is late by its own fault.
static bool list_blockers(int slot, uint64_t since, struct buffer *blockers) {
  size_t before = blockers->length;
  if (list_known_origins(slot, blockers)) {
    return true;
  }
  if (list_absent(slot, true, blockers)) {
    return blockers->length > before || !gate_area_at(wait_state_of(slot)->gate)->is_multi_node;
  }
  return list_timed_out_on(slot, since, blockers);
}

bool deadlock_add_stopped_origins(struct failure *timeout) {
  bool found = false;
  for (int slot = 0; slot < timeout->world_size; slot++) {
    if (is_stopped(slot)) {
      failure_add(timeout, FAILURE_ORIGINS, rank_at(slot)->rank);
      found = true;
    }
  }
  return found;
}

// This node does not know what a rank on another node waits for. The hub tells it where such a
// chain ends, once the waits in it have lasted a few tenths of a second.
//
// The graph also lacks the waits inside a library, for a launch lock, and for the lock of the gate
// table. Any stopped rank may be the cause of such a wait. So if the graph ends at a rank that is
// in a slow call, the stopped ranks take the blame in its place.
void deadlock_add_origins(struct failure *timeout, uint64_t since, const struct gate *gate) {
  struct buffer queue = {0};
  bool is_known = gate && gate->area &&
                  control.self->wait_state.gate == gate_area_offset(gate->area) &&
                  list_known_origins(control.slot, &queue);
  for (int rank = 0; !is_known && rank < timeout->world_size; rank++) {
    if (failure_has(timeout, FAILURE_CULPRITS, rank)) {
      buffer_append(&queue, &rank, sizeof rank);
    }
  }
  bool *visited = memory_zeroed((size_t)timeout->world_size, sizeof *visited);
  bool found = false;
  for (size_t next = 0; next < queue.length / sizeof(int); next++) {
    int slot = control_find_slot(((const int *)queue.data)[next]);
    if (visited[slot]) {
      continue;
    }
    visited[slot] = true;
    // This must be read before list_blockers runs: a rank whose wait times out writes its
    // last_timeout first, and clears waiting_since afterwards.
    bool is_waiting = !is_stopped(slot) && atomic_load(&rank_at(slot)->last_call.waiting_since);
    bool ends_chain = is_stopped(slot) || !list_blockers(slot, since, &queue);
    // If we are blamed along with it, then it is only another member inside the same library call.
    bool is_fellow = control.self && failure_has(timeout, FAILURE_CULPRITS, control.self->rank) &&
                     failure_has(timeout, FAILURE_CULPRITS, rank_at(slot)->rank);
    bool is_self = control.self && slot == control.slot;
    if (ends_chain && !is_fellow && !is_self) {
      found = true;
      if (!is_waiting || !deadlock_add_stopped_origins(timeout)) {
        failure_add(timeout, FAILURE_ORIGINS, rank_at(slot)->rank);
      }
    }
  }
  free(visited);
  buffer_free(&queue);
  if (!found) {
    deadlock_add_stopped_origins(timeout);
  }
}

struct deadlock_wait *deadlock_wait_of(int slot) {
  // The arrays never need to grow. A process other than a supervisor searches only in a world of
  // one rank, and a supervisor's world keeps its size.
  if (!waits) {
    world_size = control.shared->world_size;
    waits = memory_zeroed((size_t)world_size, sizeof *waits);
    baselines = memory_zeroed((size_t)world_size, sizeof *baselines);
  }
  return &waits[slot];
}

void deadlock_read(void) {
  // The lock keeps the areas that are read here from being reused.
  bool is_locked = gate_area_try_lock();
  for (int slot = 0; slot < control.shared->size; slot++) {
    struct deadlock_wait *wait = deadlock_wait_of(slot);
    wait->awaited.length = 0;
    wait->version = is_locked ? deadlock_list_awaited(slot, &wait->awaited) : 0;
    const struct gate_area *area = gate_area_at(wait_state_of(slot)->gate);
    wait->is_any = wait_state_of(slot)->any.count > 0;
    wait->is_multi_node = wait->version && !wait->is_any && area->is_multi_node;
    wait->is_at_group_gate = wait->is_multi_node && !area->is_channel;
    wait->key = wait->is_at_group_gate ? area->key : 0;
    wait->sync_seq = wait_state_of(slot)->sync_seq;
    if (!wait->version) {
      (void)list_timed_out_on(slot, 0, &wait->awaited);
    }
  }
  if (is_locked) {
    gate_area_unlock();
  }
}

// A rank of a proven cycle leaves its gate only through a failure, such as a timeout or the one
// posted here. A rank whose version has changed has left so, and is skipped.
void deadlock_fail(const int *ranks, size_t count) {
  if (!gate_area_try_lock()) { // the next search proves the cycle again
    return;
  }
  for (size_t i = 0; i < count; i++) {
    int slot = control_find_slot(ranks[i]);
    const struct wait_state *wait_state = wait_state_of(slot);
    if (!control_is_local(slot)) {
      continue;
    }
    struct gate_area *area = gate_area_at(wait_state->gate);
    uint64_t sequence = wait_state->sequence;
    struct call call = wait_state->call;
    atomic_thread_fence(memory_order_acquire);
    uint64_t version = deadlock_wait_of(slot)->version;
    if (version && atomic_load(&wait_state->version) == version) {
      struct failure *failure = failure_new(FAILURE_DEADLOCK, area->size, world_size);
      failure->sequence = sequence;
      failure->call = call;
      for (size_t culprit = 0; culprit < count; culprit++) {
        failure_blame(failure, ranks[culprit]);
      }
      gate_area_fail(area, failure);
      free(failure);
    }
  }
  gate_area_unlock();
  control_wake_all();
}

// Returns whether the cycle of these world ranks is now proven. If the cycle is new, or one of its
// ranks has moved, takes new baselines.
static bool is_proven(const int *ranks, size_t count) {
  static uint64_t last_cycle_id;
  // The passes of a mirror are as old as its latest update, so they may be from before the cycle
  // was seen. With mirrors, the baseline of passes is therefore taken one search later.
  int baseline_age = control.shared->size < world_size ? 1 : 0;
  bool unchanged = true;
  bool retried = true;
  for (size_t i = 0; i < count; i++) {
    const struct baseline *baseline = &baselines[ranks[i]];
    const struct wait_state *wait_state = wait_state_of(control_find_slot(ranks[i]));
    // The first pass that ends after the baseline may have begun before it, but the second cannot.
    retried &=
        baseline->age >= baseline_age && atomic_load(&wait_state->passes) >= baseline->passes + 2;
    unchanged &= baseline->cycle_id == baselines[ranks[0]].cycle_id &&
                 baseline->version == atomic_load(&wait_state->version);
  }
  last_cycle_id++;
  for (size_t i = 0; i < count; i++) {
    struct baseline *baseline = &baselines[ranks[i]];
    int slot = control_find_slot(ranks[i]);
    if (unchanged) {
      baseline->age++;
    } else {
      baseline->cycle_id = last_cycle_id;
      baseline->age = 0;
    }
    baseline->version = waits[slot].version;
    if (baseline->age <= baseline_age) {
      baseline->passes = atomic_load(&wait_state_of(slot)->passes);
    }
  }
  return unchanged && retried;
}

static const int *edges_of(int world_rank, size_t *count) {
  const struct deadlock_wait *wait = deadlock_wait_of(control_find_slot(world_rank));
  const struct buffer *edges = wait->edges ? wait->edges : &wait->awaited;
  *count = wait->version && !wait->may_be_freed ? edges->length / sizeof(int) : 0;
  return (const int *)edges->data;
}

static void (*report_proof)(const int *ranks, size_t count);

static void report_if_proven(const int *ranks, size_t count) {
  if (is_proven(ranks, count)) {
    report_proof(ranks, count);
  }
}

static int *cycle_ids; // by world rank; 0 for a rank that is in no cycle

static void label_cycle(const int *ranks, size_t count) {
  for (size_t i = 0; i < count; i++) {
    cycle_ids[ranks[i]] = ranks[0] + 1;
  }
}

// Returns whether it has marked any. That takes edges away, which may split a cycle.
static bool mark_ranks_that_may_be_freed(void) {
  bool has_marked = false;
  cycle_ids = memory_zeroed((size_t)world_size, sizeof *cycle_ids);
  graph_find_cycles(world_size, edges_of, label_cycle);
  for (int rank = 0; rank < world_size; rank++) {
    struct deadlock_wait *wait = deadlock_wait_of(control_find_slot(rank));
    size_t count;
    const int *edges = edges_of(rank, &count);
    for (size_t i = 0; wait->is_any && i < count; i++) {
      if (!cycle_ids[rank] || cycle_ids[edges[i]] != cycle_ids[rank]) {
        wait->may_be_freed = has_marked = true;
      }
    }
  }
  free(cycle_ids);
  return has_marked;
}

void deadlock_search_graph(void (*on_proof)(const int *ranks, size_t count)) {
  bool has_waits_for_any = false;
  for (int slot = 0; slot < control.shared->world_size; slot++) {
    struct deadlock_wait *wait = deadlock_wait_of(slot);
    wait->may_be_freed = false;
    has_waits_for_any |= wait->version && wait->is_any;
  }
  while (has_waits_for_any && mark_ranks_that_may_be_freed()) {
  }
  report_proof = on_proof;
  graph_find_cycles(control.shared->world_size, edges_of, report_if_proven);
}

void deadlock_search(void (*on_proof)(const int *ranks, size_t count)) {
  deadlock_read();
  deadlock_search_graph(on_proof);
}
