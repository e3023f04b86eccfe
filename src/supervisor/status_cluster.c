// The hub asks the spokes, passes their answers on, and then surveys its own ranks. A spoke asks
// the hub to do all that. Askers take turns.
#include "supervisor/status_cluster.h"

#include <stdlib.h>

#define PATIENCE_MS 800
#define PATIENCE_FOR_EACH_RANK_MS 4

struct turn {
  struct link *link; // NULL once cancelled
  bool final;
  status_done *done;
  STAILQ_ENTRY(turn) next;
};

static STAILQ_HEAD(, turn) turns = STAILQ_HEAD_INITIALIZER(turns);
static uv_timer_t timer;

static void begin_turn(void);

static void end_turn(uv_timer_t *handle) {
  struct turn *turn = STAILQ_FIRST(&turns);
  STAILQ_REMOVE_HEAD(&turns, next);
  if (!STAILQ_EMPTY(&turns)) {
    begin_turn();
  }
  if (turn->link) {
    peers.is_spoke ? turn->done(turn->link)
                   : status_local_query(turn->link, turn->final, turn->done);
  }
  free(turn);
}

void status_cluster_check_complete(void) {
  bool is_complete = !STAILQ_EMPTY(&turns);
  PEERS_EACH(peer) { is_complete &= !peer->link.open || peer->open_surveys == 0; }
  if (is_complete) {
    uv_timer_start(&timer, end_turn, 0, 0);
  }
}

static void begin_turn(void) {
  struct shared_frame *shared = shared_frame_begin(FRAME_SURVEY);
  frame_add_number(&shared->frame, STAILQ_FIRST(&turns)->final);
  peer_broadcast(shared);
  PEERS_EACH(peer) { peer->open_surveys++; }
  uint64_t patience =
      PATIENCE_MS + PATIENCE_FOR_EACH_RANK_MS *
                        (uint64_t)(control.shared->world_size / control.shared->node_count);
  uv_timer_start(&timer, end_turn, peers.is_spoke ? 3 * patience : patience, 0);
  status_cluster_check_complete();
}

void status_cluster_query(struct link *link, bool final, status_done *done) {
  if (!peer_any_is_open()) {
    status_local_query(link, final, done);
    return;
  }
  if (!timer.loop) {
    uv_timer_init(uv_default_loop(), &timer);
  }
  struct turn *turn = memory_zeroed(1, sizeof *turn);
  *turn = (struct turn){.link = link, .final = final, .done = done};
  STAILQ_INSERT_TAIL(&turns, turn, next);
  if (STAILQ_FIRST(&turns) == turn) {
    begin_turn();
  }
}

static void say_surveyed(struct link *link) { link_send(link, shared_frame_begin(FRAME_SURVEYED)); }

void status_cluster_receive(struct peer *peer, struct frame *frame) {
  const struct turn *turn = STAILQ_FIRST(&turns);
  if (frame->type == FRAME_SURVEY) {
    peers.is_spoke ? status_local_query(&peer->link, frame_number(frame), say_surveyed)
                   : status_cluster_query(&peer->link, false, say_surveyed);
  } else if (frame->type == FRAME_SURVEYED && peer->open_surveys > 0) {
    peer->open_surveys--;
    status_cluster_check_complete();
  } else if (frame->type == FRAME_WHERE && peer->open_surveys == 1 && turn && turn->link) {
    link_send(turn->link, shared_frame_copy(*frame));
  }
}

void status_cluster_cancel(const struct link *link) {
  struct turn *turn;
  STAILQ_FOREACH (turn, &turns, next) {
    turn->link = turn->link == link ? NULL : turn->link;
  }
  status_local_cancel(link);
}
