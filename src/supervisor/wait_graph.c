// The hub gathers the wait graph in rounds: it sends query_waits, and each spoke answers with its
// blocked ranks. Both sides flush their gates first. So the edges of one round are no older than
// the round before it, which is what control/deadlock.c relies on.
#include "supervisor/wait_graph.h"

#include "control/deadlock.h"
#include "supervisor/mirror.h"

static void report_waits(void) {
  deadlock_read();
  struct buffer blocked = {0}; // of union message
  for (int slot = 0; slot < control.shared->size; slot++) {
    const struct deadlock_wait *wait = deadlock_wait_of(slot);
    const struct rank_slot *rank = &control.shared->ranks[slot];
    uint64_t passes = atomic_load(&rank->wait_state.passes);
    if (wait->version && atomic_load(&rank->wait_state.version) == wait->version) {
      buffer_append(&blocked,
                    MESSAGE(rank_wait, .rank = rank->rank, .version = (long long)wait->version,
                            .passes = (long long)passes,
                            .awaited = field_of_buffer(&wait->awaited)),
                    sizeof(union message));
    }
  }
  // The gates are flushed after the waits have been read, so that they are at least as new.
  mirror_flush_all();
  for (size_t i = 0; i < blocked.length / sizeof(union message); i++) {
    peer_broadcast((const union message *)blocked.data + i);
  }
  peer_broadcast(MESSAGE(waits_done));
  buffer_free(&blocked);
}

// Appends a list of world ranks. Returns false if the world lacks one of them.
static bool read_ranks(struct field list, struct buffer *ranks) {
  for (size_t i = 0; i < message_integer_count(list); i++) {
    if (control_find_slot(message_integer_at(list, i)) < 0) {
      return false;
    }
  }
  buffer_append(ranks, list.data, list.length);
  return true;
}

static void take_wait(const struct peer *peer, const struct message_rank_wait *blocked) {
  int slot = control_find_slot(blocked->rank);
  if (peer_of_slot(slot) != peer) {
    return;
  }
  struct deadlock_wait *wait = deadlock_wait_of(slot);
  wait->awaited.length = 0;
  wait->version = read_ranks(blocked->awaited, &wait->awaited) ? (uint64_t)blocked->version : 0;
  atomic_store(&control.shared->ranks[slot].wait_state.version, (uint64_t)blocked->version);
  atomic_store(&control.shared->ranks[slot].wait_state.passes, (uint64_t)blocked->passes);
}

static void fail_cycle(const int *ranks, size_t count) {
  if (!peers.is_spoke) {
    peer_broadcast(MESSAGE(deadlock, .ranks = field_of(ranks, count * sizeof *ranks)));
  }
  deadlock_fail(ranks, count);
  if (peers.count > 0) {
    mirror_flush_all();
  }
}

static void take_cycle(struct field ranks) {
  struct buffer cycle = {0};
  if (read_ranks(ranks, &cycle)) {
    fail_cycle((const int *)cycle.data, message_integer_count(ranks));
  }
  buffer_free(&cycle);
}

void wait_graph_receive(struct peer *peer, const union message *message) {
  if (peers.is_spoke && message->type == MESSAGE_QUERY_WAITS) {
    report_waits();
  } else if (peers.is_spoke && message->type == MESSAGE_DEADLOCK) {
    take_cycle(message->deadlock.ranks);
  } else if (!peers.is_spoke && message->type == MESSAGE_RANK_WAIT) {
    take_wait(peer, &message->rank_wait);
  } else if (message->type == MESSAGE_WAITS_DONE) {
    peer->owes_waits = false;
  }
}

static void begin_round(void) {
  for (int slot = control.shared->size; slot < control.shared->world_size; slot++) {
    deadlock_wait_of(slot)->version = 0;
  }
  PEERS_EACH(peer) { peer->owes_waits = true; }
  mirror_flush_all();
  peer_broadcast(MESSAGE(query_waits));
}

void wait_graph_tick(void) {
  if (peers.is_spoke) {
    return;
  }
  PEERS_EACH(peer) {
    if (peer->link.open && peer->owes_waits) {
      return;
    }
  }
  deadlock_search(fail_cycle);
  if (peers.count > 0) {
    begin_round();
  }
}
