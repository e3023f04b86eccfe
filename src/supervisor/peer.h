// The links between the supervisors of a job. They form a star. The hub is the supervisor that the
// job's owner has started, and it may have no ranks. The supervisor of each other node is a spoke.
// A peer is the supervisor at the other end of one such link.
#pragma once

#include "control/control.h"
#include "supervisor/output.h"

struct peer {
  struct link link; // Must be the first member: callbacks cast a link to its peer.
  int node;
  bool is_done;     // the peer has finished, so a link that closes is not a lost node
  int silent_beats; // our heartbeats since we last heard from the peer
  int running;      // the spoke's ranks that still run, as far as the hub knows
  int open_queries; // status queries that the peer has not answered yet
  bool has_waits;   // some of the spoke's ranks are blocked
  bool owes_waits;  // the spoke has not answered the hub's query_waits yet
  int owed_credit;  // messages of output for which the hub has not sent credit yet
  bool owes_input_credit;
  struct output outputs[2];
};

// A job of one node has a hub without peers.
extern struct peers {
  struct peer *all; // in the hub, one for each node; in a spoke, only the hub
  int count;
  bool is_spoke;
  bool is_unauthenticated; // no secret protects the links, so they must carry no code
  // The owner has started the other nodes, so it shows their output and passes its signals to them.
  bool started_by_owner;
  bool hub_has_terminal;
  long long clock_offset; // the hub's clock less ours, in microseconds
  const char *address;
  unsigned char key[CIPHER_KEY_BYTES]; // for the links between ranks
  uint64_t heartbeat;                  // how long a node may be silent, in nanoseconds
  struct control_layout layout;
} peers;

#define PEERS_EACH(peer)                                                                           \
  for (struct peer * (peer) = peers.all; (peer) != peers.all + peers.count; (peer)++)

// PEER_GAVE_US_UP means that the peer has closed the link after we were silent ourselves.
enum peer_close_reason { PEER_DONE, PEER_CLOSED, PEER_SILENT, PEER_GAVE_US_UP };

// Opens the links and starts the heartbeat. `on_close` is called once for each peer.
void peer_open_all(const struct message_nodes *nodes, link_handler *on_message,
                   void (*on_close)(struct peer *peer, enum peer_close_reason reason));
// The peer through which a slot's rank is reached. Returns NULL for a rank of this node, or for -1.
struct peer *peer_of_slot(int slot);
// Sends to every spoke from the hub, and to the hub from a spoke.
void peer_broadcast(const union message *message);
bool peer_any_is_open(void);
