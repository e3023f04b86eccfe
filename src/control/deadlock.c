// Proof of deadlock. An edge runs from a blocked rank to each blocked member that has not reached
// its synchronisation. A rank needs all of them, so a cycle never ends, provided that its ranks
// are really stuck and not just unscheduled. So a cycle counts only once each of its ranks has
// tried all its work from start to end since we first saw the cycle, and nothing has moved.
#include "control/deadlock.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/graph.h"

// How things stood when a rank was first seen in its cycle.
struct sighting {
  uint64_t number, version, passes;
  int age; // in readings
};

static struct deadlock_wait *waits;
static struct sighting *sightings;
static int world_size; // that both are for

void deadlock_note_blocked(const struct gate *gate) {
  struct wait_state *wait_state = &control.self->wait_state;
  if (atomic_load(&wait_state->version) & 1) {
    atomic_fetch_add(&wait_state->passes, 1);
  } else if (gate->waiting) {
    wait_state->gate = (uint64_t)((char *)gate->area - (char *)control.shared);
    wait_state->sequence = gate->sequence;
    wait_state->call = gate->call;
    wait_state->sync_seq = gate->sync_seq;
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

static struct wait_state *wait_state_of(int rank) {
  return &control.shared->ranks[rank].wait_state;
}

static struct rank_slot *rank_at(int rank) { return &control.shared->ranks[rank]; }

static bool is_stopped(int rank) { return atomic_load(&rank_at(rank)->stopped_since) != 0; }

// Without the table's lock, the area may be reused meanwhile. That gives wrong edges for a rank
// that has just moved, which will do for a message but not for a proof.
static uint64_t list_absent(int slot, bool even_if_failed, struct buffer *absent) {
  struct wait_state *wait_state = wait_state_of(slot);
  uint64_t version = atomic_load(&wait_state->version);
  struct gate_area *area = gate_area_at(wait_state->gate);
  uint32_t sync_seq = wait_state->sync_seq;
  atomic_thread_fence(memory_order_acquire);
  if (!control_is_local(slot) || !(version & 1) || atomic_load(&wait_state->version) != version ||
      atomic_load(&rank_at(slot)->state) != RANK_RUNNING) {
    return 0;
  }
  for (int member = 0; member < area->size && (even_if_failed || !atomic_load(&area->failed_at));
       member++) {
    int rank = gate_area_members(area)[member].slot;
    if (rank >= 0 && rank < control.shared->world_size &&
        !gate_area_reached(area, member, sync_seq)) {
      buffer_append(absent, &rank_at(rank)->rank, sizeof(int));
    }
  }
  return version;
}

uint64_t deadlock_list_awaited(int slot, struct buffer *awaited) {
  return list_absent(slot, false, awaited);
}

// Adds the world ranks that have held one up since that time. False if it is late by itself.
// A chain of waits tends to time out all at once, so a rank whose own wait has just failed still
// counts as held up, until it has been free for as long as it was held.
static bool list_holders(int slot, uint64_t since, struct buffer *holders) {
  if (list_absent(slot, true, holders)) {
    return true;
  }
  const struct last_timeout *last_timeout = &rank_at(slot)->last_timeout;
  uint64_t until = atomic_load(&last_timeout->until);
  since = size_max(since, atomic_load(&last_timeout->since));
  if (until <= since || clock_now() - until >= until - since) {
    return false;
  }
  buffer_append(holders, &(int){atomic_load(&last_timeout->origin)}, sizeof(int));
  return true;
}

static bool add_stopped_origins(struct failure *timeout) {
  bool found = false;
  for (int rank = 0; rank < timeout->world_size; rank++) {
    if (is_stopped(rank)) {
      failure_add(timeout, FAILURE_ORIGINS, rank_at(rank)->rank);
      found = true;
    }
  }
  return found;
}

// What a rank on another node waits for is not known here, so the graph ends at it.
// Nor does the graph show a wait inside a library, for a device's turn or for the table's lock.
// Any stopped rank may be what holds those up, so it takes the blame from a rank that waits there.
void deadlock_add_origins(struct failure *timeout, uint64_t since) {
  struct buffer queue = {0};
  for (int rank = 0; rank < timeout->world_size; rank++) {
    buffer_append(&queue, &rank, failure_has(timeout, FAILURE_CULPRITS, rank) ? sizeof rank : 0);
  }
  bool *visited = memory_zeroed((size_t)timeout->world_size, sizeof *visited);
  bool found = false;
  for (size_t next = 0; next < queue.length / sizeof(int); next++) {
    int rank = control_find_slot(((const int *)queue.data)[next]);
    if (visited[rank]) {
      continue;
    }
    visited[rank] = true;
    // Read first, since a wait that times out leaves its holdup before it ends.
    bool is_waiting = !is_stopped(rank) && atomic_load(&rank_at(rank)->last_call.waiting_since);
    if ((is_stopped(rank) || !list_holders(rank, since, &queue)) && rank != control.slot) {
      found = true;
      if (!is_waiting || !add_stopped_origins(timeout)) {
        failure_add(timeout, FAILURE_ORIGINS, rank_at(rank)->rank);
      }
    }
  }
  free(visited);
  buffer_free(&queue);
  if (!found) {
    add_stopped_origins(timeout);
  }
}

struct deadlock_wait *deadlock_wait_of(int slot) {
  if (!waits) { // only a supervisor's world has several ranks, and it never changes
    world_size = control.shared->world_size;
    waits = memory_zeroed((size_t)world_size, sizeof *waits);
    sightings = memory_zeroed((size_t)world_size, sizeof *sightings);
  }
  return &waits[slot];
}

void deadlock_read(void) {
  bool is_locked = gate_area_try_lock(); // it keeps the areas that we read from being reused
  for (int rank = 0; rank < control.shared->size; rank++) {
    struct deadlock_wait *wait = deadlock_wait_of(rank);
    wait->awaited.length = 0;
    wait->version = is_locked ? deadlock_list_awaited(rank, &wait->awaited) : 0;
  }
  if (is_locked) {
    gate_area_unlock();
  }
}

// No rank of a proven cycle leaves its gate, except through a failure like this one.
void deadlock_fail(const int *ranks, size_t count) {
  if (!gate_area_try_lock()) { // the next search proves it again
    return;
  }
  for (size_t i = 0; i < count; i++) {
    int rank = control_find_slot(ranks[i]);
    const struct wait_state *wait_state = wait_state_of(rank);
    if (!control_is_local(rank)) {
      continue;
    }
    struct gate_area *area = gate_area_at(wait_state->gate);
    uint64_t sequence = wait_state->sequence;
    struct call call = wait_state->call;
    atomic_thread_fence(memory_order_acquire);
    uint64_t version = deadlock_wait_of(rank)->version;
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

// Whether the cycle of these world ranks is proven. Starts its watch if it is new. The passes of a
// mirror are as old as the reading, so there only the next reading's are known to be from after it.
static bool is_proven(const int *ranks, size_t count) {
  static uint64_t sighted;
  int settled_age = control.shared->size < world_size;
  bool unchanged = true;
  bool tried = true;
  for (size_t i = 0; i < count; i++) {
    const struct sighting *sighting = &sightings[ranks[i]];
    const struct wait_state *wait_state = wait_state_of(control_find_slot(ranks[i]));
    // The first pass that ends may have begun before the sighting, but not the second.
    tried &=
        sighting->age >= settled_age && atomic_load(&wait_state->passes) >= sighting->passes + 2;
    unchanged &= sighting->number == sightings[ranks[0]].number &&
                 sighting->version == atomic_load(&wait_state->version);
  }
  sighted++;
  for (size_t i = 0; i < count; i++) {
    struct sighting *sighting = &sightings[ranks[i]];
    int rank = control_find_slot(ranks[i]);
    *sighting = (struct sighting){unchanged ? sighting->number : sighted, waits[rank].version,
                                  sighting->passes, unchanged ? sighting->age + 1 : 0};
    if (sighting->age <= settled_age) {
      sighting->passes = atomic_load(&wait_state_of(rank)->passes);
    }
  }
  return unchanged && tried;
}

static const int *edges_of(int world_rank, size_t *count) {
  const struct deadlock_wait *wait = deadlock_wait_of(control_find_slot(world_rank));
  *count = wait->version ? wait->awaited.length / sizeof(int) : 0;
  return (const int *)wait->awaited.data;
}

static void (*report_proof)(const int *ranks, size_t count);

static void judge(const int *ranks, size_t count) {
  if (is_proven(ranks, count)) {
    report_proof(ranks, count);
  }
}

void deadlock_search(void (*on_proof)(const int *ranks, size_t count)) {
  report_proof = on_proof;
  deadlock_read();
  graph_find_cycles(control.shared->world_size, edges_of, judge);
}
