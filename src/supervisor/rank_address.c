// Passing ranks' addresses on, through the hub.
#include "supervisor/rank_address.h"

static struct buffer *askers; // in the hub, by slot: the nodes that wait for that address, as ints

static void send_address(struct link *link, int slot) {
  const struct rank_slot *rank = &control.shared->ranks[slot];
  link_send(link,
            MESSAGE(rank_address, .rank = rank->rank, .host = field_of_text(rank->host),
                    .address = field_of_text(rank->address), .port = atomic_load(&rank->port)));
}

static void answer_askers(int slot) {
  for (size_t i = 0; askers && i < askers[slot].length / sizeof(int); i++) {
    send_address(&peers.all[((const int *)askers[slot].data)[i]].link, slot);
  }
  if (askers) {
    buffer_free(&askers[slot]);
  }
}

void rank_address_publish(int slot) {
  if (peers.is_spoke) {
    send_address(&peers.all->link, slot);
  } else {
    answer_askers(slot);
  }
}

void rank_address_find(int slot) {
  if (peers.is_spoke && !atomic_load(&control.shared->ranks[slot].port)) {
    peer_broadcast(MESSAGE(query_address, .rank = control.shared->ranks[slot].rank));
  }
}

static void take_query(struct peer *peer, int slot) {
  if (atomic_load(&control.shared->ranks[slot].port)) {
    send_address(&peer->link, slot);
    return;
  }
  if (!askers) {
    askers = memory_zeroed((size_t)control.shared->world_size, sizeof *askers);
  }
  buffer_append(&askers[slot], &peer->node, sizeof peer->node);
}

// The port is written last, and tells the ranks that the rest is there.
static void take_address(const struct message_rank_address *message, int slot) {
  struct rank_slot *rank = &control.shared->ranks[slot];
  if (!atomic_load(&rank->port)) {
    text_format(rank->host, sizeof rank->host, "%s", message->host.data);
    text_format(rank->address, sizeof rank->address, "%s", message->address.data);
    atomic_store(&rank->port, (int)message->port);
    control_wake_all();
    answer_askers(slot);
  }
}

void rank_address_receive(struct peer *peer, const union message *message) {
  bool is_query = message->type == MESSAGE_QUERY_ADDRESS;
  int slot = control_find_slot(is_query ? message->query_address.rank : message->rank_address.rank);
  if (slot >= 0 && is_query && !peers.is_spoke) {
    take_query(peer, slot);
  } else if (slot >= 0 && !is_query && peer_of_slot(slot) == peer) {
    take_address(&message->rank_address, slot);
  }
}
