// Whether the other hosts have acknowledged our messages: for proofs of deadlock, for finding a cut
// link, and before the process ends.
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "control/doorbell.h"
#include "control/rank_link_state.h"
#include "control/rank_socket.h"

#define CLOSE_TIMEOUT CLOCK_SECOND
#define PROBE_INTERVAL (200 * CLOCK_MILLISECOND)

static bool has_delivered(const struct link *link) {
  return link->state == LINK_READY && link->output.length == 0 &&
         rank_socket_has_delivered(link->descriptor);
}

bool rank_link_has_delivered(int slot) { return has_delivered(rank_link_want(slot)); }

bool rank_link_has_delivered_all(void) {
  struct link *link;
  LIST_FOREACH (link, &rank_links.all, list) {
    if (!has_ended(link) && !link->has_only_probes && !has_delivered(link)) {
      return false;
    }
  }
  return true;
}

// Any frame will do as a probe, since it is the other host's kernel that acknowledges it. So a rank
// that is stopped or starved is not taken for a cut link.
static void probe(struct link *link, uint64_t now, bool *is_node_probed) {
  if (!has_delivered(link)) {
    uint64_t last_heard = now - size_min(rank_socket_silent_for(link->descriptor), now);
    link->silent_since = link->silent_since ? size_max(link->silent_since, last_heard) : now;
  } else if (is_node_probed[rank_of(link)->node]) {
    link->silent_since = 0;
  } else {
    is_node_probed[rank_of(link)->node] = true;
    rank_link_send(link->slot, MESSAGE(heartbeat));
    link->has_only_probes = true;
    link->silent_since = now;
  }
}

void rank_link_probe(uint64_t now, uint64_t waited) {
  if (!rank_links.by_slot || now - rank_links.probed_at < size_max(PROBE_INTERVAL, waited / 8)) {
    return;
  }
  bool follows_probe = now - rank_links.probed_at < 2 * size_max(PROBE_INTERVAL, waited / 8);
  rank_links.probed_at = now;
  bool *is_node_probed = memory_zeroed((size_t)control.shared->node_count, sizeof(bool));
  struct silent_link worst = {0};
  struct link *link;
  LIST_FOREACH (link, &rank_links.all, list) {
    if (has_ended(link)) {
      continue;
    }
    if (link->state == LINK_READY) {
      link->silent_since = follows_probe ? link->silent_since : 0;
      probe(link, now, is_node_probed);
    }
    if (link->silent_since && link->silent_since < now &&
        now - link->silent_since > worst.silent_for) {
      worst = (struct silent_link){rank_of(link)->rank, now - link->silent_since, now};
      if (!atomic_load(
              &rank_of(link)->port)) { // It has connected to us, and a failure must name its host.
        doorbell_ring(&(struct doorbell_request){DOORBELL_NEEDS_ADDRESS, .slot = link->slot});
      }
    }
  }
  free(is_node_probed);
  control.self->silent_link = worst;
}

// Closing a socket that has unread bytes discards those that it has not delivered yet. So we end
// our side of each link, and wait until the other rank has seen that or has all our bytes.
static bool can_close_all(void) {
  bool can_close = true;
  struct link *link;
  LIST_FOREACH (link, &rank_links.all, list) {
    if (link->state == LINK_READY && link->output.length == 0 && !has_delivered(link)) {
      (void)shutdown(link->descriptor, SHUT_WR);
    }
    bool owes_bytes = link->state == LINK_READY ? !has_delivered(link) : link->output.length > 0;
    can_close &= !owes_bytes || has_ended(link) || atomic_load(&rank_of(link)->stopped_since);
  }
  return can_close;
}

void rank_link_deliver_rest(void) {
  uint64_t deadline = clock_now() + CLOSE_TIMEOUT;
  while (!can_close_all() && clock_now() < deadline) {
    (void)poll(&(struct pollfd){rank_links.epoll, POLLIN}, 1, STANDBY_MS);
    (void)rank_link_serve_all();
  }
}
