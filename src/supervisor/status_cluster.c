// The hub asks the spokes, passes their answers on, and then surveys its own ranks. A spoke asks
// the hub to do all that. Askers take turns.
#include "supervisor/status_cluster.h"

#include <stdlib.h>

#define PATIENCE_MS 800
#define PATIENCE_FOR_EACH_RANK_MS 4

struct turn {
  struct link *link; // NULL once cancelled
  bool final;
  survey_done *done;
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
    ties.is_spoke ? turn->done(turn->link) : survey_start(turn->link, turn->final, turn->done);
  }
  free(turn);
}

void census_note_end(void) {
  bool is_complete = !STAILQ_EMPTY(&turns);
  TIES_EACH (tie) {
    is_complete &= !tie->link.open || tie->open_surveys == 0;
  }
  if (is_complete) {
    uv_timer_start(&timer, end_turn, 0, 0);
  }
}

static void begin_turn(void) {
  struct parcel *parcel = parcel_begin(FRAME_SURVEY);
  frame_add_number(&parcel->frame, STAILQ_FIRST(&turns)->final);
  tie_broadcast(parcel);
  TIES_EACH (tie) {
    tie->open_surveys++;
  }
  uint64_t patience = PATIENCE_MS + PATIENCE_FOR_EACH_RANK_MS * (uint64_t)(node.shared->world_size /
                                                                           node.shared->node_count);
  uv_timer_start(&timer, end_turn, ties.is_spoke ? 3 * patience : patience, 0);
  census_note_end();
}

void census_start(struct link *link, bool final, survey_done *done) {
  if (!tie_any_is_open()) {
    survey_start(link, final, done);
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

static void say_surveyed(struct link *link) { link_send(link, parcel_begin(FRAME_SURVEYED)); }

void census_receive(struct tie *tie, struct frame *frame) {
  const struct turn *turn = STAILQ_FIRST(&turns);
  if (frame->type == FRAME_SURVEY) {
    ties.is_spoke ? survey_start(&tie->link, frame_number(frame), say_surveyed)
                  : census_start(&tie->link, false, say_surveyed);
  } else if (frame->type == FRAME_SURVEYED && tie->open_surveys > 0) {
    tie->open_surveys--;
    census_note_end();
  } else if (frame->type == FRAME_WHERE && tie->open_surveys == 1 && turn && turn->link) {
    link_send(turn->link, parcel_copy(*frame));
  }
}

void census_cancel(const struct link *link) {
  struct turn *turn;
  STAILQ_FOREACH (turn, &turns, next) {
    turn->link = turn->link == link ? NULL : turn->link;
  }
  survey_cancel(link);
}
