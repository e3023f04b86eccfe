// Sending and applying the changes of ranks' states.
#include "supervisor/rank_state_sync.h"

#include "base/clock.h"
#include "supervisor/judge.h"
#include "supervisor/node_gates.h"

// The hub sends each batch to every node, so its batches grow by a millisecond for this many nodes.
#define NODES_PER_BATCH_MS 8

enum { STATE_MASK = 3, STATE_STOPPED = 4, STATE_IN_GUARD = 8 };

// The entries of a rank_states message.
struct state_run {
  int first_rank, count, state;
};

static uv_timer_t batch_timer;
static uint8_t *sent_states; // by slot; NULL in a job of one node

void rank_state_sync_start(void) {
  sent_states = memory_zeroed((size_t)control.shared->world_size, sizeof *sent_states);
  uv_timer_init(uv_default_loop(), &batch_timer);
}

static int state_of(const struct rank_slot *rank) {
  return atomic_load(&rank->state) | (atomic_load(&rank->stopped_since) ? STATE_STOPPED : 0) |
         (atomic_load(&rank->guard_until) == CLOCK_NEVER ? STATE_IN_GUARD : 0);
}

static void append_change(struct buffer *runs, int rank, int state) {
  struct state_run *last =
      runs->length > 0 ? (struct state_run *)(runs->data + runs->length) - 1 : NULL;
  if (last && last->first_rank + last->count == rank && last->state == state) {
    last->count++;
  } else {
    buffer_append(runs, &(struct state_run){rank, 1, state}, sizeof *last);
  }
}

void rank_state_sync_flush(void) {
  if (!sent_states) {
    return;
  }
  struct buffer runs = {0};
  bool any_has_ended = false;
  int slots = peers.is_spoke ? control.shared->size : control.shared->world_size;
  for (int slot = 0; slot < slots; slot++) {
    int state = state_of(&control.shared->ranks[slot]);
    if (state != sent_states[slot]) {
      append_change(&runs, control.shared->ranks[slot].rank, state);
      any_has_ended |= (state ^ sent_states[slot]) & STATE_MASK;
      sent_states[slot] = (uint8_t)state;
    }
  }
  if (runs.length > 0) {
    node_gates_read_doorbell(); // A rank's last failure must arrive before the news of its end.
    peer_broadcast(MESSAGE(rank_states, .runs = field_of_buffer(&runs)));
  }
  if (any_has_ended) {
    judge_note_end();
  }
  buffer_free(&runs);
}

static void on_batch_timer(uv_timer_t *timer) { rank_state_sync_flush(); }

void rank_state_sync_note_change(void) {
  if (sent_states && !uv_is_active((uv_handle_t *)&batch_timer)) {
    uv_timer_start(&batch_timer, on_batch_timer, 1 + (uint64_t)peers.count / NODES_PER_BATCH_MS, 0);
  }
}

static void apply_state(struct rank_slot *rank, int state) {
  if ((state ^ state_of(rank)) & STATE_IN_GUARD) {
    atomic_store(&rank->guard_until, state & STATE_IN_GUARD ? CLOCK_NEVER : clock_now());
  }
  atomic_store(&rank->stopped_since, state & STATE_STOPPED ? clock_now() : 0);
  atomic_compare_exchange_strong(&rank->state, &(int){RANK_RUNNING}, state & STATE_MASK);
}

void rank_state_sync_receive(const struct peer *peer, const struct message_rank_states *changes) {
  struct state_run run;
  for (size_t at = 0; at + sizeof run <= changes->runs.length; at += sizeof run) {
    memcpy(&run, changes->runs.data + at, sizeof run);
    for (int i = 0; i < run.count && (run.state & STATE_MASK) <= RANK_FAILED; i++) {
      int slot = control_find_slot((long long)run.first_rank + i);
      if (slot < 0) {
        break;
      }
      if (peer_of_slot(slot) == peer) {
        apply_state(&control.shared->ranks[slot], run.state);
      }
    }
  }
  control_wake_all();
  rank_state_sync_note_change();
}
