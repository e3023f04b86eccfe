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
  struct peer *peer;
  struct shared_frame *shared;
  STAILQ_ENTRY(deferred) next;
};

static STAILQ_HEAD(, deferred) backlog = STAILQ_HEAD_INITIALIZER(backlog);
static uv_timer_t batch_timer, backlog_timer;
static uint8_t *told; // each rank's state, as last sent

bool rank_state_sync_start(struct error *error) {
  told = memory_zeroed((size_t)control.shared->world_size, sizeof *told);
  uv_timer_init(uv_default_loop(), &batch_timer);
  uv_timer_init(uv_default_loop(), &backlog_timer);
  return mirror_start(error);
}

static int state_of(const struct rank_slot *rank) {
  return atomic_load(&rank->state) | (atomic_load(&rank->stopped_since) ? STATE_STOPPED : 0) |
         (atomic_load(&rank->guard_until) == CLOCK_NEVER ? STATE_IN_GUARD : 0);
}

void rank_state_sync_flush(void) {
  struct buffer changes = {0};
  for (int i = 0; told && i < (peers.is_spoke ? control.shared->size : control.shared->world_size);
       i++) {
    struct change change = {control.shared->ranks[i].rank, state_of(&control.shared->ranks[i])};
    buffer_append(&changes, &change, change.state != told[i] ? sizeof change : 0);
    told[i] = (uint8_t)change.state;
  }
  if (changes.length > 0) {
    mirror_flush_all();
    struct shared_frame *shared = shared_frame_begin(FRAME_STATE);
    frame_add(&shared->frame, changes.data, changes.length);
    peer_broadcast(shared);
  }
  buffer_free(&changes);
}

static void on_batch_timer(uv_timer_t *timer) { rank_state_sync_flush(); }

void rank_state_sync_note_change(void) {
  if (told && !uv_is_active((uv_handle_t *)&batch_timer)) {
    uv_timer_start(&batch_timer, on_batch_timer, BATCH_MS, 0);
  }
}

static void apply_states(const struct peer *peer, struct field changes) {
  for (size_t at = 0; at + sizeof(struct change) <= changes.length; at += sizeof(struct change)) {
    struct change change;
    memcpy(&change, changes.data + at, sizeof change);
    int index = control_find_slot(change.rank);
    if (peer_of_slot(index) != peer || (change.state & STATE_MASK) > RANK_FAILED) {
      continue;
    }
    struct rank_slot *rank = &control.shared->ranks[index];
    if ((change.state ^ state_of(rank)) & STATE_IN_GUARD) {
      atomic_store(&rank->guard_until, change.state & STATE_IN_GUARD ? CLOCK_NEVER : clock_now());
    }
    atomic_store(&rank->stopped_since, change.state & STATE_STOPPED ? clock_now() : 0);
    atomic_compare_exchange_strong(&rank->state, &(int){RANK_RUNNING}, change.state & STATE_MASK);
  }
  control_wake_all();
  rank_state_sync_note_change();
}

static void answer_waits(void) {
  deadlock_read();
  struct shared_frame *shared = shared_frame_begin(FRAME_WAITS);
  for (int i = 0; i < control.shared->size; i++) {
    const struct deadlock_wait *wait = deadlock_wait_of(i);
    const struct rank_slot *rank = &control.shared->ranks[i];
    struct blocked blocked = {(uint64_t)rank->rank, wait->version,
                              atomic_load(&rank->wait_state.passes)};
    if (wait->version && atomic_load(&rank->wait_state.version) == wait->version) {
      frame_add(&shared->frame, &blocked, sizeof blocked);
      frame_add(&shared->frame, wait->awaited.data, wait->awaited.length);
    }
  }
  mirror_flush_all();
  peer_broadcast(shared);
}

// Appends a list of world ranks. False if the world lacks one.
static bool read_ranks(struct field list, struct buffer *ranks) {
  buffer_append(ranks, list.data, list.length / sizeof(int) * sizeof(int));
  for (size_t i = 0; i < ranks->length / sizeof(int); i++) {
    if (control_find_slot(((const int *)ranks->data)[i]) < 0) {
      return false;
    }
  }
  return true;
}

static void take_waits(struct peer *peer, struct frame *frame) {
  while (frame_has_field(frame)) {
    struct blocked blocked = {0};
    struct field field = frame_field(frame);
    memcpy(&blocked, field.data, size_min(field.length, sizeof blocked));
    field = frame_field(frame);
    int index = control_find_slot((long long)blocked.rank);
    if (peer_of_slot(index) == peer) {
      struct deadlock_wait *wait = deadlock_wait_of(index);
      wait->awaited.length = 0;
      wait->version = read_ranks(field, &wait->awaited) ? blocked.version : 0;
      atomic_store(&control.shared->ranks[index].wait_state.version, blocked.version);
      atomic_store(&control.shared->ranks[index].wait_state.passes, blocked.passes);
    }
  }
  peer->owes_waits = false;
}

static void fail_cycle(const int *ranks, size_t count) {
  if (!peers.is_spoke) {
    struct shared_frame *shared = shared_frame_begin(FRAME_DEADLOCK);
    frame_add(&shared->frame, ranks, count * sizeof *ranks);
    peer_broadcast(shared);
  }
  deadlock_fail(ranks, count);
  if (told) {
    mirror_flush_all();
  }
}

void rank_state_sync_tick(void) {
  rank_state_sync_flush();
  bool is_complete = !peers.is_spoke;
  PEERS_EACH(peer) { is_complete &= !peer->link.open || !peer->owes_waits; }
  if (!is_complete) {
    return;
  }
  deadlock_search(fail_cycle);
  if (told) {
    for (int i = control.shared->size; i < control.shared->world_size; i++) {
      deadlock_wait_of(i)->version = 0;
    }
    PEERS_EACH(peer) { peer->owes_waits = true; }
    mirror_flush_all();
    peer_broadcast(shared_frame_begin(FRAME_WAITS));
  }
}

static bool apply(struct peer *peer, struct frame frame) {
  if (frame.type == FRAME_GATE) {
    return mirror_receive(peer, frame);
  }
  struct buffer cycle = {0};
  if (frame.type == FRAME_STATE) {
    apply_states(peer, frame_field(&frame));
  } else if (frame.type == FRAME_WAITS) {
    peers.is_spoke ? answer_waits() : take_waits(peer, &frame);
  } else if (peers.is_spoke && read_ranks(frame_field(&frame), &cycle)) {
    fail_cycle((const int *)cycle.data, cycle.length / sizeof(int));
  }
  buffer_free(&cycle);
  return true;
}

static void work_off_backlog(uv_timer_t *timer) {
  for (struct deferred *first; (first = STAILQ_FIRST(&backlog));) {
    if (!apply(first->peer, frame_in(&first->shared->frame))) {
      return;
    }
    STAILQ_REMOVE_HEAD(&backlog, next);
    shared_frame_release(first->shared);
    free(first);
  }
  uv_timer_stop(&backlog_timer);
}

void rank_state_sync_receive(struct peer *peer, struct frame *frame) {
  if (told && (!STAILQ_EMPTY(&backlog) || !apply(peer, *frame))) {
    struct deferred *deferred = memory_zeroed(1, sizeof *deferred);
    *deferred = (struct deferred){.peer = peer, .shared = shared_frame_copy(*frame)};
    if (STAILQ_EMPTY(&backlog)) {
      uv_timer_start(&backlog_timer, work_off_backlog, 1, 1);
    }
    STAILQ_INSERT_TAIL(&backlog, deferred, next);
  }
}
