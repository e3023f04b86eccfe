// Opening the links to the other supervisors, and their heartbeat. Silence is counted in our own
// beats and not by the clock, so a supervisor that was frozen itself blames nobody when it wakes.
#include "supervisor/peer.h"

#include <fcntl.h>

#include "base/clock.h"

// The number of beats in the time after which a silent node is lost.
#define BEATS 20

struct peers peers;

static void (*report_close)(struct peer *peer, enum peer_close_reason reason);
static uv_timer_t beat_timer;
static uint64_t beat_period, last_beat;
// Until this time, a link that closes is explained by a gap in our own beats.
static uint64_t own_silence_until;

// A peer's beats are out of step with ours, so it may give us up two periods early.
static void note_own_silence(void) {
  uint64_t now = clock_now();
  if (now - last_beat >= (BEATS - 2) * beat_period) {
    own_silence_until = now + BEATS / 4 * beat_period;
  }
}

static bool is_silent(const struct peer *peer) { return peer->silent_beats >= BEATS - 1; }

static void on_link_close(struct link *link) {
  struct peer *peer = (struct peer *)link;
  note_own_silence();
  if (peer->is_done) {
    report_close(peer, PEER_DONE);
  } else if (is_silent(peer)) {
    report_close(peer, PEER_SILENT);
  } else {
    report_close(peer, clock_now() < own_silence_until ? PEER_GAVE_US_UP : PEER_CLOSED);
  }
}

static void beat(uv_timer_t *timer) {
  note_own_silence();
  last_beat = clock_now();
  peer_broadcast(MESSAGE(heartbeat));
  PEERS_EACH(peer) {
    peer->silent_beats = peer->link.has_received ? 0 : peer->silent_beats + 1;
    peer->link.has_received = false;
    if (is_silent(peer)) {
      link_close(&peer->link);
    }
  }
}

static void read_layout(const struct message_nodes *nodes) {
  static struct buffer node_of_rank;
  buffer_append(&node_of_rank, nodes->node_of_rank.data, nodes->node_of_rank.length);
  peers.layout.own = (int)nodes->own_node;
  peers.layout.world_size = (int)message_integer_count(nodes->node_of_rank);
  peers.layout.nodes = (const int *)node_of_rank.data;
}

// The hub has an entry for every node, its own included, and counts the ranks of the others.
static void make_hub_entries(void) {
  const struct control_layout *layout = &peers.layout;
  for (int rank = 0; rank < layout->world_size; rank++) {
    if (layout->nodes[rank] >= peers.count) {
      peers.count = layout->nodes[rank] + 1;
    }
  }
  peers.all = memory_zeroed((size_t)peers.count, sizeof *peers.all);
  for (int rank = 0; rank < layout->world_size; rank++) {
    if (layout->nodes[rank] != layout->own) {
      peers.all[layout->nodes[rank]].running++;
    }
  }
}

void peer_open_all(const struct message_nodes *nodes, link_handler *on_message,
                   void (*on_close)(struct peer *peer, enum peer_close_reason reason)) {
  uint64_t period = size_max((size_t)nodes->heartbeat_ms / BEATS, 1);
  beat_period = period * CLOCK_MILLISECOND;
  last_beat = clock_now();
  report_close = on_close;
  peers.is_spoke = !nodes->is_hub;
  peers.is_unauthenticated = nodes->is_unauthenticated;
  peers.started_by_owner = nodes->started_by_owner;
  peers.hub_has_terminal = nodes->hub_has_terminal;
  peers.address = memory_copy_text(nodes->address.data);
  memcpy(peers.key, nodes->key.data, size_min(nodes->key.length, sizeof peers.key));
  peers.heartbeat = (uint64_t)nodes->heartbeat_ms * CLOCK_MILLISECOND;
  peers.clock_offset = nodes->clock_offset_us;
  read_layout(nodes);
  peers.count = 1;
  if (peers.is_spoke) {
    peers.all = memory_zeroed(1, sizeof *peers.all);
  } else {
    make_hub_entries();
  }
  struct field ciphers = nodes->peer_ciphers;
  struct field cipher;
  for (size_t i = 0; message_next_string(&ciphers, &cipher); i++) {
    int node = message_integer_at(nodes->peer_nodes, i);
    int descriptor = message_integer_at(nodes->peer_descriptors, i);
    struct peer *peer = &peers.all[peers.is_spoke ? 0 : node];
    peer->node = node;
    peer->link = (struct link){
        .on_message = on_message, .on_close = on_link_close, .reader.is_encrypted = true};
    memcpy(&peer->link.reader.cipher, cipher.data, size_min(cipher.length, sizeof(struct cipher)));
    (void)fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    link_open(&peer->link, descriptor);
  }
  uv_timer_init(uv_default_loop(), &beat_timer);
  uv_timer_start(&beat_timer, beat, period, period);
}

struct peer *peer_of_slot(int slot) {
  if (slot < 0 || control_is_local(slot)) {
    return NULL;
  }
  return &peers.all[peers.is_spoke ? 0 : control.shared->ranks[slot].node];
}

void peer_broadcast(const union message *message) {
  if (peers.count == 0) {
    return;
  }
  struct shared_frame *shared = shared_frame_new(message);
  PEERS_EACH(peer) { link_send_shared(&peer->link, shared); }
  shared_frame_release(shared);
}

bool peer_any_is_open(void) {
  PEERS_EACH(peer) {
    if (peer->link.open) {
      return true;
    }
  }
  return false;
}
