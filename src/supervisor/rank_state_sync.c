// Sending and applying the changes of ranks' states.
#include "supervisor/rank_state_sync.h"

#include <stdlib.h>

#include "base/clock.h"
#include "supervisor/mirror.h"
#include "supervisor/wait_graph.h"

#define BATCH_MS 1

enum { STATE_MASK = 3, STATE_STOPPED = 4, STATE_IN_GUARD = 8 };

// A message that must wait for the lock on the table of gates, or for an earlier message that does.
struct deferred {
  struct peer *peer;
  struct shared_frame *shared;
  STAILQ_ENTRY(deferred) next;
};

static STAILQ_HEAD(, deferred) backlog = STAILQ_HEAD_INITIALIZER(backlog);
static uv_timer_t batch_timer, backlog_timer;
static uint8_t *sent_states; // by slot; NULL in a job of one node

bool rank_state_sync_start(struct error *error) {
  sent_states = memory_zeroed((size_t)control.shared->world_size, sizeof *sent_states);
  uv_timer_init(uv_default_loop(), &batch_timer);
  uv_timer_init(uv_default_loop(), &backlog_timer);
  return mirror_start(error);
}

static int state_of(const struct rank_slot *rank) {
  return atomic_load(&rank->state) | (atomic_load(&rank->stopped_since) ? STATE_STOPPED : 0) |
         (atomic_load(&rank->guard_until) == CLOCK_NEVER ? STATE_IN_GUARD : 0);
}

void rank_state_sync_flush(void) {
  if (!sent_states) {
    return;
  }
  struct buffer ranks = {0};
  struct buffer states = {0};
  int slots = peers.is_spoke ? control.shared->size : control.shared->world_size;
  for (int slot = 0; slot < slots; slot++) {
    int state = state_of(&control.shared->ranks[slot]);
    if (state != sent_states[slot]) {
      buffer_append(&ranks, &control.shared->ranks[slot].rank, sizeof(int));
      buffer_append(&states, &state, sizeof state);
      sent_states[slot] = (uint8_t)state;
    }
  }
  if (ranks.length > 0) {
    mirror_flush_all(); // A rank's last calls must arrive before the news of its end.
    peer_broadcast(
        MESSAGE(rank_states, .ranks = field_of_buffer(&ranks), .states = field_of_buffer(&states)));
  }
  buffer_free(&ranks);
  buffer_free(&states);
}

static void on_batch_timer(uv_timer_t *timer) { rank_state_sync_flush(); }

void rank_state_sync_note_change(void) {
  if (sent_states && !uv_is_active((uv_handle_t *)&batch_timer)) {
    uv_timer_start(&batch_timer, on_batch_timer, BATCH_MS, 0);
  }
}

static void apply_state(struct rank_slot *rank, int state) {
  if ((state ^ state_of(rank)) & STATE_IN_GUARD) {
    atomic_store(&rank->guard_until, state & STATE_IN_GUARD ? CLOCK_NEVER : clock_now());
  }
  atomic_store(&rank->stopped_since, state & STATE_STOPPED ? clock_now() : 0);
  atomic_compare_exchange_strong(&rank->state, &(int){RANK_RUNNING}, state & STATE_MASK);
}

static void apply_states(const struct peer *peer, const struct message_rank_states *changes) {
  size_t count =
      size_min(message_integer_count(changes->ranks), message_integer_count(changes->states));
  for (size_t i = 0; i < count; i++) {
    int slot = control_find_slot(message_integer_at(changes->ranks, i));
    int state = message_integer_at(changes->states, i);
    if (peer_of_slot(slot) == peer && (state & STATE_MASK) <= RANK_FAILED) {
      apply_state(&control.shared->ranks[slot], state);
    }
  }
  control_wake_all();
  rank_state_sync_note_change();
}

// Returns false if the message must be offered again.
static bool apply(struct peer *peer, const union message *message) {
  if (message->type == MESSAGE_GATE) {
    return mirror_receive(peer, &message->gate);
  }
  if (message->type == MESSAGE_RANK_STATES) {
    apply_states(peer, &message->rank_states);
  } else {
    wait_graph_receive(peer, message);
  }
  return true;
}

static void apply_backlog(uv_timer_t *timer) {
  for (struct deferred *first; (first = STAILQ_FIRST(&backlog));) {
    union message message = shared_frame_message(first->shared);
    if (!apply(first->peer, &message)) {
      return;
    }
    STAILQ_REMOVE_HEAD(&backlog, next);
    shared_frame_release(first->shared);
    free(first);
  }
  uv_timer_stop(&backlog_timer);
}

void rank_state_sync_receive(struct peer *peer, const union message *message) {
  if (!sent_states || (STAILQ_EMPTY(&backlog) && apply(peer, message))) {
    return;
  }
  struct deferred *deferred = memory_zeroed(1, sizeof *deferred);
  *deferred = (struct deferred){.peer = peer, .shared = shared_frame_new(message)};
  if (STAILQ_EMPTY(&backlog)) {
    uv_timer_start(&backlog_timer, apply_backlog, 1, 1);
  }
  STAILQ_INSERT_TAIL(&backlog, deferred, next);
}
