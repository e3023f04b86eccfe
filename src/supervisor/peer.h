// The links between the supervisors of a job. They form a star: the hub is the supervisor of the
// job's owner, and may have no ranks; each other node's is a spoke.
#pragma once

#include "control/control.h"
#include "supervisor/output.h"

struct peer {
  struct link link; // first, so that one is the other
  int node;
  bool is_done; // so its closing is no loss
  int silent_beats;
  int running;      // of the spoke's ranks, as far as the hub knows
  int open_surveys; // that we have asked for
  bool owes_waits;
  int owed_credit; // frames of output that the hub has not yet answered
  struct output outputs[2];
};

// A job of one node has a hub without ties.
extern struct peers {
  struct peer *all; // a hub's by node, and a spoke's one
  int count;
  bool is_spoke;
  bool is_unauthenticated; // no secret protects them, so they carry no code
  bool started_by_owner;   // the owner has started the other nodes, so their output and signals are
                           // its own
  bool hub_has_terminal;
  long long clock_offset; // the hub's less ours, in microseconds
  const char *address;
  struct control_layout layout;
} peers;

#define PEERS_EACH(peer)                                                                           \
  for (struct peer * (peer) = peers.all; (peer) != peers.all + peers.count; (peer)++)

// Reads a FRAME_NODES. `on_end` is called once for each tie, with what became of the other side, or
// with NULL if it was done.
void peer_open_all(struct frame *nodes, void (*on_frame)(struct link *, struct frame *),
                   void (*on_end)(struct peer *peer, const char *close_reason));
// The tie behind which a rank or its mirror lies; NULL for one of our own, or for -1.
struct peer *peer_of_slot(int slot);
// Both release the parcel.
void peer_broadcast(struct shared_frame *shared);
void peer_send_to_hub(struct shared_frame *shared);
bool peer_any_is_open(void);
