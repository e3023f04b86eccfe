// Opening the ties, and their heartbeat. Silence is counted in beats of our own and not by the
// clock, so a supervisor that was frozen itself blames nobody when it wakes.
#include "supervisor/peer.h"

#include <fcntl.h>
#include <string.h>

#define BEATS 20 // in the time after which a silent node is lost

struct peers peers;

static void (*report_end)(struct peer *peer, const char *close_reason);
static uv_timer_t beat_timer;

static void on_close(struct link *link) {
  struct peer *peer = (struct peer *)link;
  report_end(peer, peer->is_done ? NULL : peer->silent_beats >= BEATS - 1 ? "silent" : "closed");
}

static void beat(uv_timer_t *timer) {
  peer_broadcast(shared_frame_begin(FRAME_BEAT));
  PEERS_EACH(peer) {
    peer->silent_beats = peer->link.has_heard ? 0 : peer->silent_beats + 1;
    peer->link.has_heard = false;
    if (peer->silent_beats >= BEATS - 1) {
      link_close(&peer->link);
    }
  }
}

void peer_open_all(struct frame *nodes, void (*on_frame)(struct link *, struct frame *),
                   void (*on_end)(struct peer *peer, const char *close_reason)) {
  static struct buffer homes;
  report_end = on_end;
  peers.layout.own = (int)frame_number(nodes);
  peers.is_spoke = !frame_number(nodes);
  uint64_t period = size_max((size_t)frame_number(nodes) / BEATS, 1);
  peers.is_unauthenticated = frame_number(nodes);
  peers.started_by_owner = frame_number(nodes);
  peers.hub_has_terminal = frame_number(nodes);
  peers.address = memory_copy_text(frame_field(nodes).data);
  peers.clock_offset = frame_number(nodes);
  peers.layout.world_size = (int)buffer_append_numbers(&homes, frame_field(nodes).data);
  peers.layout.nodes = (const int *)homes.data;
  peers.count = 1;
  for (int rank = 0; rank < peers.layout.world_size && !peers.is_spoke; rank++) {
    peers.count =
        peers.layout.nodes[rank] < peers.count ? peers.count : peers.layout.nodes[rank] + 1;
  }
  peers.all = memory_zeroed((size_t)peers.count, sizeof *peers.all);
  for (int rank = 0; rank < peers.layout.world_size && !peers.is_spoke; rank++) {
    peers.all[peers.layout.nodes[rank]].running += peers.layout.nodes[rank] != peers.layout.own;
  }
  while (frame_has_field(nodes)) {
    int home = (int)frame_number(nodes);
    int descriptor = (int)frame_number(nodes);
    struct peer *peer = &peers.all[peers.is_spoke ? 0 : home];
    peer->node = home;
    peer->link =
        (struct link){.on_frame = on_frame, .on_close = on_close, .reader.is_encrypted = true};
    memcpy(&peer->link.reader.cipher, frame_field(nodes).data, sizeof(struct cipher));
    (void)fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    link_open(&peer->link, descriptor);
  }
  uv_timer_init(uv_default_loop(), &beat_timer);
  uv_timer_start(&beat_timer, beat, period, period);
}

struct peer *peer_of_slot(int slot) {
  return slot < 0 || control_is_local(slot) ? NULL
         : peers.is_spoke                   ? peers.all
                                            : &peers.all[control.shared->ranks[slot].node];
}

void peer_broadcast(struct shared_frame *shared) {
  PEERS_EACH(peer) { link_share(&peer->link, shared); }
  shared_frame_release(shared);
}

void peer_send_to_hub(struct shared_frame *shared) {
  peers.is_spoke ? peer_broadcast(shared) : shared_frame_release(shared);
}

bool peer_any_is_open(void) {
  PEERS_EACH(peer) {
    if (peer->link.open) {
      return true;
    }
  }
  return false;
}
