// A spoke tells the hub when one of its ranks has been blocked for a while. From then on the hub
// asks it for its blocked ranks in rounds, until it has none. So the edges of one round are no
// older than the round before it, which is what control/deadlock.c relies on.
//
// The edges of a rank that waits at a group's gate on several nodes come from the judge.
#include "supervisor/wait_graph.h"

#include <stdlib.h>

#include "base/clock.h"
#include "control/deadlock.h"
#include "control/rank_runs.h"
#include "supervisor/judge.h"

#define SLOW_WAIT (50 * CLOCK_MILLISECOND)

// A synchronisation that blocked ranks wait for, in this round.
struct awaited_gate {
  uint64_t key;
  uint32_t sync_seq;
  struct buffer absent; // the members that have not reached it
  struct buffer edges;  // those of them that are blocked, and were so before they were seen absent
  bool has_origins;
  struct wait_origins origins;
};

// What the hub remembers of a rank from one round to the next.
struct graph_rank {
  uint64_t version, first_seen; // of its wait
  int gate;                     // an index in `gates`, or -1
  bool has_origins;
  struct wait_origins origins, sent_origins;
};

static struct graph_rank *ranks; // by slot
static struct buffer gates;      // of struct awaited_gate
static bool has_announced_waits, is_round_open;

static struct awaited_gate *gate_at(int index) { return (struct awaited_gate *)gates.data + index; }
static int gate_count(void) { return (int)(gates.length / sizeof(struct awaited_gate)); }

static bool has_slow_wait(void) {
  for (int slot = 0; slot < control.shared->size; slot++) {
    const struct rank_slot *rank = &control.shared->ranks[slot];
    uint64_t since = atomic_load(&rank->last_call.waiting_since);
    if (since && clock_now() >= since + SLOW_WAIT && atomic_load(&rank->state) == RANK_RUNNING) {
      return true;
    }
  }
  return false;
}

static void report_waits(void) {
  deadlock_read();
  has_announced_waits = false;
  for (int slot = 0; slot < control.shared->size; slot++) {
    const struct deadlock_wait *wait = deadlock_wait_of(slot);
    const struct rank_slot *rank = &control.shared->ranks[slot];
    uint64_t passes = atomic_load(&rank->wait_state.passes);
    if (wait->version ? atomic_load(&rank->wait_state.version) == wait->version
                      : wait->awaited.length > 0) {
      has_announced_waits = true;
      peer_broadcast(MESSAGE(
          rank_wait, .rank = rank->rank, .version = (long long)wait->version,
          .passes = (long long)passes, .awaited = field_of_buffer(&wait->awaited),
          .is_any = wait->is_any, .is_multi_node = wait->is_multi_node, .key = (long long)wait->key,
          .sync_seq = wait->is_at_group_gate ? (long long)wait->sync_seq : MESSAGE_NONE));
    }
  }
  peer_broadcast(MESSAGE(waits_done, .has_waits = has_announced_waits));
}

static void take_wait(const struct peer *peer, const struct message_rank_wait *blocked) {
  int slot = control_find_slot(blocked->rank);
  if (peer_of_slot(slot) != peer) {
    return;
  }
  struct deadlock_wait *wait = deadlock_wait_of(slot);
  wait->awaited.length = 0;
  wait->version = rank_list_read(blocked->awaited, &wait->awaited) ? (uint64_t)blocked->version : 0;
  wait->is_any = blocked->is_any;
  wait->is_multi_node = blocked->is_multi_node;
  wait->is_at_group_gate = blocked->sync_seq != MESSAGE_NONE;
  wait->key = (uint64_t)blocked->key;
  wait->sync_seq = (uint32_t)blocked->sync_seq;
  atomic_store(&control.shared->ranks[slot].wait_state.version, (uint64_t)blocked->version);
  atomic_store(&control.shared->ranks[slot].wait_state.passes, (uint64_t)blocked->passes);
}

static void fail_cycle(const int *cycle, size_t count) {
  if (!peers.is_spoke) {
    peer_broadcast(MESSAGE(deadlock, .ranks = field_of(cycle, count * sizeof *cycle)));
  }
  deadlock_fail(cycle, count);
}

static void take_cycle(struct field list) {
  struct buffer cycle = {0};
  if (rank_list_read(list, &cycle)) {
    fail_cycle((const int *)cycle.data, message_integer_count(list));
  }
  buffer_free(&cycle);
}

static int find_gate(const struct deadlock_wait *wait) {
  int index = gate_count() - 1;
  while (index >= 0 &&
         (gate_at(index)->key != wait->key || gate_at(index)->sync_seq != wait->sync_seq)) {
    index--;
  }
  if (index < 0) {
    struct awaited_gate gate = {wait->key, wait->sync_seq};
    buffer_append(&gates, &gate, sizeof gate);
  }
  return index < 0 ? gate_count() - 1 : index;
}

// A member that was absent may have come since, unless it has been in one wait all along.
static void list_edges(int index) {
  struct awaited_gate *gate = gate_at(index);
  struct buffer absent = {0};
  uint64_t asked_at = judge_list_absent(gate->key, gate->sync_seq, &absent);
  for (size_t i = 0; i < absent.length / sizeof(struct absent_member); i++) {
    const struct absent_member *member = (const struct absent_member *)absent.data + i;
    const struct graph_rank *rank = &ranks[control_find_slot(member->rank)];
    if (rank->gate == index) {
      continue;
    }
    buffer_append(&gate->absent, &member->rank, sizeof(int));
    if (rank->version && rank->first_seen <= asked_at && !member->is_on_its_way) {
      buffer_append(&gate->edges, &member->rank, sizeof(int));
    } else if (rank->version) {
      judge_refresh(gate->key);
    }
  }
  buffer_free(&absent);
}

static void link_gates(void) {
  for (int index = 0; index < gate_count(); index++) {
    buffer_free(&gate_at(index)->absent);
    buffer_free(&gate_at(index)->edges);
  }
  gates.length = 0;
  uint64_t now = clock_now();
  for (int slot = 0; slot < control.shared->world_size; slot++) {
    const struct deadlock_wait *wait = deadlock_wait_of(slot);
    struct graph_rank *rank = &ranks[slot];
    rank->first_seen = rank->version == wait->version ? rank->first_seen : now;
    rank->version = wait->version;
    rank->gate = wait->version && wait->is_at_group_gate ? find_gate(wait) : -1;
    rank->has_origins = false;
  }
  for (int index = 0; index < gate_count(); index++) {
    list_edges(index);
  }
  for (int slot = 0; slot < control.shared->world_size; slot++) {
    deadlock_wait_of(slot)->edges = ranks[slot].gate < 0 ? NULL : &gate_at(ranks[slot].gate)->edges;
  }
}

static void add_origin(struct wait_origins *origins, int rank) {
  int at = 0;
  while (at < origins->count && origins->ranks[at] != rank) {
    at++;
  }
  if (at == origins->count && at < (int)LENGTH(origins->ranks)) {
    origins->ranks[origins->count++] = rank;
  }
}

// Where the chains end that start at the rank's wait. Each rank and gate is followed once in a
// round, so a chain that runs into a cycle has no end.
// NOLINTNEXTLINE(misc-no-recursion): a chain is no longer than the world has ranks.
static const struct wait_origins *origins_of(int slot) {
  struct graph_rank *rank = &ranks[slot];
  struct awaited_gate *gate = rank->gate < 0 ? NULL : gate_at(rank->gate);
  bool *is_known = gate ? &gate->has_origins : &rank->has_origins;
  struct wait_origins *origins = gate ? &gate->origins : &rank->origins;
  const struct buffer *awaited = gate ? &gate->absent : &deadlock_wait_of(slot)->awaited;
  if (*is_known) {
    return origins;
  }
  *is_known = true;
  *origins = (struct wait_origins){0};
  for (size_t i = 0; i < awaited->length / sizeof(int); i++) {
    int other = control_find_slot(((const int *)awaited->data)[i]);
    bool waits = ranks[other].gate >= 0 ? gate_at(ranks[other].gate)->absent.length > 0
                                        : deadlock_wait_of(other)->awaited.length > 0;
    if (!waits || atomic_load(&control.shared->ranks[other].stopped_since)) {
      add_origin(origins, control.shared->ranks[other].rank);
      continue;
    }
    const struct wait_origins *further = origins_of(other);
    for (int j = 0; j < further->count; j++) {
      add_origin(origins, further->ranks[j]);
    }
  }
  return origins;
}

static void take_origins(const struct message_rank_origins *message) {
  int slot = control_find_slot(message->rank);
  if (slot < 0 || !control_is_local(slot)) {
    return;
  }
  struct wait_origins origins = {.version = (uint64_t)message->version};
  for (size_t i = 0; i < message_integer_count(message->origins); i++) {
    add_origin(&origins, message_integer_at(message->origins, i));
  }
  control.shared->ranks[slot].wait_state.origins = origins;
}

static void send_origins(int slot) {
  struct wait_origins origins = *origins_of(slot);
  struct wait_origins *sent = &ranks[slot].sent_origins;
  size_t bytes = (size_t)origins.count * sizeof(int);
  origins.version = ranks[slot].version;
  if (origins.count == 0 || (sent->version == origins.version && sent->count == origins.count &&
                             memcmp(sent->ranks, origins.ranks, bytes) == 0)) {
    return;
  }
  *sent = origins;
  const union message *message =
      MESSAGE(rank_origins, .rank = control.shared->ranks[slot].rank,
              .version = (long long)origins.version, .origins = field_of(origins.ranks, bytes));
  if (control_is_local(slot)) {
    take_origins(&message->rank_origins);
  } else {
    link_send(&peer_of_slot(slot)->link, message);
  }
}

static void finish_round(void) {
  is_round_open = false;
  deadlock_read();
  link_gates();
  for (int slot = 0; slot < control.shared->world_size; slot++) {
    if (ranks[slot].version && deadlock_wait_of(slot)->is_multi_node) {
      send_origins(slot);
    }
  }
  deadlock_search_graph(fail_cycle);
}

static void finish_round_if_complete(void) {
  bool is_complete = is_round_open;
  PEERS_EACH(peer) { is_complete &= !peer->link.open || !peer->owes_waits; }
  if (is_complete) {
    finish_round();
  }
}

// A spoke that still owes its answer is not asked again, and its ranks count as not blocked.
static void begin_round(void) {
  static bool had_waits;
  bool has_waits = has_slow_wait();
  PEERS_EACH(peer) { has_waits |= peer->link.open && peer->has_waits; }
  is_round_open = has_waits || had_waits;
  had_waits = has_waits;
  if (!is_round_open) {
    return;
  }
  if (!ranks) {
    ranks = memory_zeroed((size_t)control.shared->world_size, sizeof *ranks);
  }
  for (int slot = control.shared->size; slot < control.shared->world_size; slot++) {
    deadlock_wait_of(slot)->version = 0;
    deadlock_wait_of(slot)->awaited.length = 0;
  }
  PEERS_EACH(peer) {
    if (peer->has_waits && !peer->owes_waits) {
      peer->owes_waits = true;
      link_send(&peer->link, MESSAGE(query_waits));
    }
  }
  finish_round_if_complete();
}

void wait_graph_tick(void) {
  if (peers.count == 0) {
    deadlock_search(fail_cycle);
  } else if (peers.is_spoke && !has_announced_waits && has_slow_wait()) {
    has_announced_waits = true;
    peer_broadcast(MESSAGE(has_waits));
  } else if (!peers.is_spoke) {
    if (is_round_open) {
      finish_round();
    }
    begin_round();
  }
}

void wait_graph_receive(struct peer *peer, const union message *message) {
  if (peers.is_spoke && message->type == MESSAGE_QUERY_WAITS) {
    report_waits();
  } else if (peers.is_spoke && message->type == MESSAGE_DEADLOCK) {
    take_cycle(message->deadlock.ranks);
  } else if (peers.is_spoke && message->type == MESSAGE_RANK_ORIGINS) {
    take_origins(&message->rank_origins);
  } else if (!peers.is_spoke && message->type == MESSAGE_HAS_WAITS) {
    peer->has_waits = true;
  } else if (!peers.is_spoke && message->type == MESSAGE_RANK_WAIT) {
    take_wait(peer, &message->rank_wait);
  } else if (!peers.is_spoke && message->type == MESSAGE_WAITS_DONE) {
    peer->owes_waits = false;
    peer->has_waits = message->waits_done.has_waits;
    finish_round_if_complete();
  }
}

const struct buffer *wait_graph_awaited(long long rank, long long waited_ms) {
  int slot = control_find_slot(rank);
  if (!ranks || slot < 0 || !ranks[slot].version || ranks[slot].gate < 0 ||
      (long long)((clock_now() - ranks[slot].first_seen) / CLOCK_MILLISECOND) > waited_ms) {
    return NULL;
  }
  return &gate_at(ranks[slot].gate)->absent;
}
