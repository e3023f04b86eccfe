// A FRAME_STATE has the ranks whose state has changed. The hub gathers the wait graph in rounds: it
// sends an empty FRAME_WAITS, and each spoke answers with two fields for each blocked rank. Gates
// are flushed before each of these frames, so the edges of a round are no older than the round
// before, which is what control/deadlock.c counts on.
#include "supervisor/rank_state_sync.h"

#include <stdlib.h>

#include "base/clock.h"
#include "control/deadlock.h"
#include "supervisor/mirror.h"

#define BATCH_MS 1

enum { STATE_MASK = 3, STATE_STOPPED = 4, STATE_IN_GUARD = 8 };

struct change {
  int rank, state;
};

struct blocked {
  uint64_t rank, version, passes;
};

// A frame that must wait for the table of gates, or for an earlier frame that does.
struct deferred {
  struct tie *tie;
  struct parcel *parcel;
  STAILQ_ENTRY(deferred) next;
};

static STAILQ_HEAD(, deferred) backlog = STAILQ_HEAD_INITIALIZER(backlog);
static uv_timer_t batch_timer, backlog_timer;
static uint8_t *told; // each rank's state, as last sent

bool gossip_start(struct problem *problem) {
  told = memory_zeroed((size_t)node.shared->world_size, sizeof *told);
  uv_timer_init(uv_default_loop(), &batch_timer);
  uv_timer_init(uv_default_loop(), &backlog_timer);
  return mirror_start(problem);
}

static int state_of(const struct node_rank *rank) {
  return atomic_load(&rank->state) | (atomic_load(&rank->stopped_since) ? STATE_STOPPED : 0) |
         (atomic_load(&rank->guard_until) == CLOCK_NEVER ? STATE_IN_GUARD : 0);
}

void gossip_flush(void) {
  struct buffer changes = {0};
  for (int i = 0; told && i < (ties.is_spoke ? node.shared->size : node.shared->world_size); i++) {
    struct change change = {node.shared->ranks[i].rank, state_of(&node.shared->ranks[i])};
    buffer_append(&changes, &change, change.state != told[i] ? sizeof change : 0);
    told[i] = (uint8_t)change.state;
  }
  if (changes.length > 0) {
    mirror_flush_all();
    struct parcel *parcel = parcel_begin(FRAME_STATE);
    frame_add(&parcel->frame, changes.data, changes.length);
    tie_broadcast(parcel);
  }
  buffer_free(&changes);
}

static void on_batch_timer(uv_timer_t *timer) { gossip_flush(); }

void gossip_note_change(void) {
  if (told && !uv_is_active((uv_handle_t *)&batch_timer)) {
    uv_timer_start(&batch_timer, on_batch_timer, BATCH_MS, 0);
  }
}

static void apply_states(const struct tie *tie, struct field changes) {
  for (size_t at = 0; at + sizeof(struct change) <= changes.length; at += sizeof(struct change)) {
    struct change change;
    memcpy(&change, changes.data + at, sizeof change);
    int index = node_find(change.rank);
    if (tie_to(index) != tie || (change.state & STATE_MASK) > RANK_FAILED) {
      continue;
    }
    struct node_rank *rank = &node.shared->ranks[index];
    if ((change.state ^ state_of(rank)) & STATE_IN_GUARD) {
      atomic_store(&rank->guard_until, change.state & STATE_IN_GUARD ? CLOCK_NEVER : clock_now());
    }
    atomic_store(&rank->stopped_since, change.state & STATE_STOPPED ? clock_now() : 0);
    atomic_compare_exchange_strong(&rank->state, &(int){RANK_RUNNING}, change.state & STATE_MASK);
  }
  node_wake_all();
  gossip_note_change();
}

static void answer_waits(void) {
  deadlock_read();
  struct parcel *parcel = parcel_begin(FRAME_WAITS);
  for (int i = 0; i < node.shared->size; i++) {
    const struct deadlock_wait *wait = deadlock_wait_of(i);
    const struct node_rank *rank = &node.shared->ranks[i];
    struct blocked blocked = {(uint64_t)rank->rank, wait->version,
                              atomic_load(&rank->blockage.passes)};
    if (wait->version && atomic_load(&rank->blockage.version) == wait->version) {
      frame_add(&parcel->frame, &blocked, sizeof blocked);
      frame_add(&parcel->frame, wait->awaited.data, wait->awaited.length);
    }
  }
  mirror_flush_all();
  tie_broadcast(parcel);
}

// Appends a list of world ranks. False if the world lacks one.
static bool read_ranks(struct field list, struct buffer *ranks) {
  buffer_append(ranks, list.data, list.length / sizeof(int) * sizeof(int));
  for (size_t i = 0; i < ranks->length / sizeof(int); i++) {
    if (node_find(((const int *)ranks->data)[i]) < 0) {
      return false;
    }
  }
  return true;
}

static void take_waits(struct tie *tie, struct frame *frame) {
  while (frame_has_field(frame)) {
    struct blocked blocked = {0};
    struct field field = frame_field(frame);
    memcpy(&blocked, field.data, size_min(field.length, sizeof blocked));
    field = frame_field(frame);
    int index = node_find((long long)blocked.rank);
    if (tie_to(index) == tie) {
      struct deadlock_wait *wait = deadlock_wait_of(index);
      wait->awaited.length = 0;
      wait->version = read_ranks(field, &wait->awaited) ? blocked.version : 0;
      atomic_store(&node.shared->ranks[index].blockage.version, blocked.version);
      atomic_store(&node.shared->ranks[index].blockage.passes, blocked.passes);
    }
  }
  tie->owes_waits = false;
}

static void fail_cycle(const int *ranks, size_t count) {
  if (!ties.is_spoke) {
    struct parcel *parcel = parcel_begin(FRAME_DEADLOCK);
    frame_add(&parcel->frame, ranks, count * sizeof *ranks);
    tie_broadcast(parcel);
  }
  deadlock_fail(ranks, count);
  if (told) {
    mirror_flush_all();
  }
}

void gossip_tick(void) {
  gossip_flush();
  bool is_complete = !ties.is_spoke;
  TIES_EACH (tie) {
    is_complete &= !tie->link.open || !tie->owes_waits;
  }
  if (!is_complete) {
    return;
  }
  deadlock_search(fail_cycle);
  if (told) {
    for (int i = node.shared->size; i < node.shared->world_size; i++) {
      deadlock_wait_of(i)->version = 0;
    }
    TIES_EACH (tie) {
      tie->owes_waits = true;
    }
    mirror_flush_all();
    tie_broadcast(parcel_begin(FRAME_WAITS));
  }
}

static bool apply(struct tie *tie, struct frame frame) {
  if (frame.type == FRAME_GATE) {
    return mirror_receive(tie, frame);
  }
  struct buffer cycle = {0};
  if (frame.type == FRAME_STATE) {
    apply_states(tie, frame_field(&frame));
  } else if (frame.type == FRAME_WAITS) {
    ties.is_spoke ? answer_waits() : take_waits(tie, &frame);
  } else if (ties.is_spoke && read_ranks(frame_field(&frame), &cycle)) {
    fail_cycle((const int *)cycle.data, cycle.length / sizeof(int));
  }
  buffer_free(&cycle);
  return true;
}

static void work_off_backlog(uv_timer_t *timer) {
  for (struct deferred *first; (first = STAILQ_FIRST(&backlog));) {
    if (!apply(first->tie, frame_in(&first->parcel->frame))) {
      return;
    }
    STAILQ_REMOVE_HEAD(&backlog, next);
    parcel_release(first->parcel);
    free(first);
  }
  uv_timer_stop(&backlog_timer);
}

void gossip_receive(struct tie *tie, struct frame *frame) {
  if (told && (!STAILQ_EMPTY(&backlog) || !apply(tie, *frame))) {
    struct deferred *deferred = memory_zeroed(1, sizeof *deferred);
    *deferred = (struct deferred){.tie = tie, .parcel = parcel_copy(*frame)};
    if (STAILQ_EMPTY(&backlog)) {
      uv_timer_start(&backlog_timer, work_off_backlog, 1, 1);
    }
    STAILQ_INSERT_TAIL(&backlog, deferred, next);
  }
}
