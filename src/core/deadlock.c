// Proof of deadlock. An edge runs from a blocked rank to each blocked member that has not reached
// its synchronisation. A rank needs all of them, so a cycle never ends, provided that its ranks
// are really stuck and not just unscheduled. So a cycle counts only once each of its ranks has
// tried all its work from start to end since we first saw the cycle, and nothing has moved.
#include "core/deadlock.h"

#include <stdlib.h>
#include <string.h>

#define WORDS (NODE_RANK_LIMIT / 64)

struct vertex {
  uint64_t version, gate, sequence;
  uint64_t reaches[WORDS];
  // How things stood when it was first seen in its cycle.
  uint64_t sighting, sighted_version, sighted_passes;
};

static struct vertex *vertices;
static uint64_t sightings;

void deadlock_note_blocked(const struct gate *gate) {
  struct blockage *blockage = &node.self->blockage;
  if (atomic_load(&blockage->version) & 1) {
    atomic_fetch_add(&blockage->passes, 1);
  } else if (gate->waiting) {
    blockage->gate = (uint64_t)((char *)gate->area - (char *)node.shared);
    blockage->sequence = gate->sequence;
    blockage->call = gate->call;
    blockage->stamp = gate->stamp;
    atomic_fetch_add(&blockage->version, 1);
  }
}

void deadlock_note_moving(void) {
  struct blockage *blockage = &node.self->blockage;
  if (atomic_load_explicit(&blockage->version, memory_order_relaxed) & 1) {
    atomic_fetch_add(&blockage->version, 1);
  }
}

static struct blockage *blockage_of(int rank) { return &node.shared->ranks[rank].blockage; }

static bool has_edge(const struct vertex *from, int to) {
  return from->reaches[to / 64] >> to % 64 & 1;
}

static bool reaches(int from, int to) { return has_edge(&vertices[from], to); }

static bool in_cycle_with(int a, int b) { return reaches(a, b) && reaches(b, a); }

static bool is_blocked(int rank) {
  return atomic_load(&blockage_of(rank)->version) & 1 &&
         atomic_load(&node.shared->ranks[rank].state) == RANK_RUNNING;
}

// Without the table's lock, the area may be reused meanwhile. That gives wrong edges for a rank
// that has just moved, which will do for a message but not for a proof.
static void read_edges(struct vertex *vertex, int rank, bool only_to_blocked) {
  struct blockage *blockage = blockage_of(rank);
  vertex->version = atomic_load(&blockage->version);
  vertex->gate = blockage->gate;
  vertex->sequence = blockage->sequence;
  uint32_t stamp = blockage->stamp;
  atomic_thread_fence(memory_order_acquire);
  if (!(vertex->version & 1) || atomic_load(&blockage->version) != vertex->version) {
    return;
  }
  struct gate_area *area = gate_area_at(vertex->gate);
  for (int member = 0; member < area->size && !atomic_load(&area->failed_at); member++) {
    int awaited = gate_area_members(area)[member].local_rank;
    if (awaited >= 0 && awaited < node.shared->size && !gate_area_reached(area, member, stamp) &&
        (!only_to_blocked || is_blocked(awaited))) {
      vertex->reaches[awaited / 64] |= UINT64_C(1) << awaited % 64;
    }
  }
}

int deadlock_list_awaited(int local_rank, int awaited[NODE_RANK_LIMIT]) {
  struct vertex vertex = {0};
  if (is_blocked(local_rank)) {
    read_edges(&vertex, local_rank, false);
  }
  int count = 0;
  for (int rank = 0; rank < node.shared->size; rank++) {
    if (has_edge(&vertex, rank)) {
      awaited[count++] = node.shared->ranks[rank].rank;
    }
  }
  return count;
}

static bool is_stopped(int rank) {
  return atomic_load(&node.shared->ranks[rank].stopped_since) != 0;
}

void deadlock_add_origins(struct failure *timeout) {
  int size = node.shared->size;
  int queue[NODE_RANK_LIMIT];
  bool queued[NODE_RANK_LIMIT];
  int count = 0;
  for (int rank = 0; rank < size; rank++) {
    queued[rank] = failure_has(timeout, FAILURE_CULPRITS, node.shared->ranks[rank].rank);
    queue[count] = rank;
    count += queued[rank];
  }
  bool found = false;
  for (int next = 0; next < count; next++) {
    int rank = queue[next];
    struct vertex vertex = {0};
    if (is_blocked(rank) && !is_stopped(rank)) {
      read_edges(&vertex, rank, false);
    } else if (rank != node.local_rank) {
      failure_add(timeout, FAILURE_ORIGINS, node.shared->ranks[rank].rank);
      found = true;
    }
    for (int awaited = 0; awaited < size; awaited++) {
      if (has_edge(&vertex, awaited) && !queued[awaited]) {
        queued[awaited] = true;
        queue[count++] = awaited;
      }
    }
  }
  // A stopped rank may hold what is no gate: the table's lock, or a device's turn.
  for (int rank = 0; rank < size && !found; rank++) {
    if (is_stopped(rank)) {
      failure_add(timeout, FAILURE_ORIGINS, node.shared->ranks[rank].rank);
    }
  }
}

static void close_over_edges(int size) {
  for (int via = 0; via < size; via++) {
    for (int from = 0; from < size; from++) {
      for (int word = 0; reaches(from, via) && word * 64 < size; word++) {
        vertices[from].reaches[word] |= vertices[via].reaches[word];
      }
    }
  }
}

// Whether the cycle through `first`, its lowest rank, is proven. Starts its watch if it is new.
static bool is_proven(int first, int size) {
  bool unchanged = true;
  bool tried = true;
  for (int rank = first; rank < size; rank++) {
    const struct vertex *vertex = &vertices[rank];
    if (in_cycle_with(first, rank)) {
      // The first pass that ends may have begun before the sighting, but not the second.
      tried &= atomic_load(&blockage_of(rank)->passes) >= vertex->sighted_passes + 2;
      unchanged &= vertex->sighting == vertices[first].sighting &&
                   vertex->sighted_version == atomic_load(&blockage_of(rank)->version);
    }
  }
  sightings++;
  for (int rank = first; rank < size && !unchanged; rank++) {
    if (in_cycle_with(first, rank)) {
      vertices[rank].sighting = sightings;
      vertices[rank].sighted_version = vertices[rank].version;
      vertices[rank].sighted_passes = atomic_load(&blockage_of(rank)->passes);
    }
  }
  return unchanged && tried;
}

static void fail_cycle(int first, int size) {
  for (int rank = first; rank < size; rank++) {
    if (in_cycle_with(first, rank)) {
      struct gate_area *area = gate_area_at(vertices[rank].gate);
      struct failure *failure = failure_new(FAILURE_DEADLOCK, area->size, node.shared->world_size);
      failure->sequence = vertices[rank].sequence;
      failure->call = blockage_of(rank)->call;
      for (int culprit = first; culprit < size; culprit++) {
        if (in_cycle_with(first, culprit)) {
          failure_blame(failure, node.shared->ranks[culprit].rank);
        }
      }
      gate_area_fail(area, failure);
      free(failure);
    }
  }
  node_wake_all();
}

static bool leads_cycle(int rank) {
  for (int lower = 0; lower < rank; lower++) {
    if (in_cycle_with(rank, lower)) {
      return false;
    }
  }
  return reaches(rank, rank);
}

void deadlock_search(void) {
  int size = node.shared->size;
  if (!vertices) {
    vertices = memory_zeroed((size_t)size, sizeof *vertices);
  }
  if (!gate_area_try_lock()) { // it keeps the areas that we read from being reused
    return;
  }
  for (int rank = 0; rank < size; rank++) {
    memset(vertices[rank].reaches, 0, sizeof vertices[rank].reaches);
    if (is_blocked(rank)) {
      read_edges(&vertices[rank], rank, true);
    }
  }
  close_over_edges(size);
  for (int rank = 0; rank < size; rank++) {
    if (leads_cycle(rank) && is_proven(rank, size)) {
      fail_cycle(rank, size);
    }
  }
  gate_area_unlock();
}
