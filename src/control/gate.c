// One member's side of a gate: attaching, publishing, polling and failing.
#include "control/gate.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "control/gate_channel.h"
#include "control/gate_exchange.h"

// A dying process may close its connections long before it has ended, since a device's driver first
// tears its context down.
#define DEATH_TIMEOUT (2 * CLOCK_SECOND)

RARE bool gate_attach(struct gate *gate) {
  if (gate_channel_take_repeat(gate) || !gate_area_try_lock()) {
    return false;
  }
  gate->area = gate_area_open(gate->key, gate->member_slots, gate->size, gate->buffer_bytes,
                              gate->is_channel);
  gate_area_unlock();
  gate->control = control.shared;
  if (!gate->area) {
    gate_fail_here(gate, FAILURE_BACKEND,
                   "the node's control memory is full; free the groups that are no longer used");
    return false;
  }
  gate->line_pairs = gate_area_line_pairs(gate->area);
  gate->buffers = gate_area_buffers(gate->area);
  for (int member = 0; member < gate->size; member++) {
    int slot = gate->member_slots[member];
    if (control_is_local(slot)) {
      gate->futex_words_used |= UINT32_C(1) << slot / 32;
      gate->futex_masks[slot / 32] |= UINT32_C(1) << slot % 32;
    }
  }
  if (gate->is_channel) {
    gate_channel_open(gate);
  } else if (gate->is_multi_node) {
    gate_exchange_open(gate);
  }
  return true;
}

// Closes what belongs to the area that we have left, and clears all fields but those that
// gate_attach needs.
static void clear(struct gate *gate, struct gate_channel channel) {
  gate_wake_members(gate);
  if (gate->cpu_library.state) {
    gate->cpu_library.close(gate->cpu_library.state);
  }
  if (gate->device.state) {
    gate->device.close(gate->device.state);
  }
  free(gate->failure);
  *gate = (struct gate){.key = gate->key,
                        .size = gate->size,
                        .member = gate->member,
                        .member_slots = gate->member_slots,
                        .buffer_bytes = gate->buffer_bytes,
                        .group_name = gate->group_name,
                        .is_multi_node = gate->is_multi_node,
                        .is_channel = gate->is_channel,
                        .control = gate->control,
                        .channel = channel};
}

void gate_detach(struct gate *gate, enum gate_leave_reason leave_reason) {
  if (gate->area) {
    gate_area_release(gate->area, gate->member, leave_reason);
  }
  if (gate->is_channel) {
    gate_channel_close(gate, leave_reason);
  } else if (gate->is_multi_node) {
    gate_exchange_close(gate);
  }
  clear(gate, (struct gate_channel){0});
}

void gate_renew_channel(struct gate *gate) {
  gate_channel_renew(gate);
  clear(gate, gate->channel);
  gate->key = digest_add(gate->channel.key, gate->channel.generation);
}

// Returns whether a member has ended without arriving. Such a member will never arrive, so all
// members that look later get the same answer.
static bool is_gone(const struct gate *gate, int member) {
  return atomic_load(&gate_rank(gate, member)->state) != RANK_RUNNING &&
         !gate_area_reached(gate->area, member, gate->sync_seq);
}

// If each member read every line, a synchronisation would cost the square of the group's size. So
// the members of a large group share one scan. Each goes on from where the latest has stopped. A
// slow member may store an older state, which is still true.
#define SHARED_SCAN_LEAST_MEMBERS 32

union scan {
  struct {
    uint32_t sync_seq;
    uint16_t arrived; // all members below this index have
    uint8_t flags;    // the union of theirs
    bool differs;     // from member 0's call
  };
  uint64_t bits;
};

static bool all_arrived_by_shared_scan(struct gate *gate) {
  _Atomic uint64_t *shared = &gate->area->scans[gate->sync_seq & 1];
  union scan scan = {.bits = atomic_load_explicit(shared, memory_order_acquire)};
  if (scan.sync_seq != gate->sync_seq) {
    scan = (union scan){.sync_seq = gate->sync_seq};
  }
  int before = scan.arrived;
  for (; scan.arrived < gate->size && gate_area_reached(gate->area, scan.arrived, gate->sync_seq);
       scan.arrived++) {
    const struct gate_line *line = gate_line(gate, scan.arrived);
    scan.flags |= (uint8_t)line->flags;
    scan.differs |= gate->comparing && !call_equals(&line->call, &gate_line(gate, 0)->call);
  }
  if (scan.arrived > before) {
    atomic_store_explicit(shared, scan.bits, memory_order_release);
  }
  gate->arrived = scan.arrived;
  gate->flags |= scan.flags;
  gate->differs |= scan.differs;
  return scan.arrived == gate->size;
}

static inline bool all_arrived(struct gate *gate) {
  if (gate->size >= SHARED_SCAN_LEAST_MEMBERS && !gate->is_multi_node && !gate->skips_ended &&
      !gate->log_stream) {
    return gate->arrived == gate->size || all_arrived_by_shared_scan(gate);
  }
  const struct call *own = &gate_line(gate, gate->member)->call;
  for (; gate->arrived < gate->size; gate->arrived++) {
    const struct gate_line *line = gate_line(gate, gate->arrived);
    if (gate->arrived == gate->member) {
      continue;
    }
    if (atomic_load_explicit(&line->sync_seq, memory_order_acquire) == gate->sync_seq) {
      gate->flags |= line->flags;
      gate->differs |= gate->comparing && !call_equals(&line->call, own);
    } else if (!gate->skips_ended || !is_gone(gate, gate->arrived)) {
      return false;
    }
  }
  return true;
}

void gate_publish(struct gate *gate, uint32_t flags, const struct call *call) {
  struct gate_line *line = &gate->line_pairs[gate->member].lines[++gate->sync_seq & 1];
  line->flags = flags;
  if (call) {
    line->call = *call;
  }
  atomic_store_explicit(&line->sync_seq, gate->sync_seq, memory_order_release);
  if (gate->has_skipped) {
    gate->has_skipped = false;
    atomic_store(&gate_area_members(gate->area)[gate->member].skipped, 0);
  }
  gate->waiting = true;
  gate->comparing = call != NULL;
  gate->arrived = 0;
  gate->flags = flags;
  // The last member to pass this fence sees every line, and does the one wake-up that is needed.
  // The prefetch lets the cache miss on a peer's line overlap with the fence.
  __builtin_prefetch(gate_line(gate, gate->member == 0 ? gate->size - 1 : 0));
  atomic_thread_fence(memory_order_seq_cst);
  if (gate->exchange) {
    gate_exchange_begin(gate);
  } else if (!gate->is_multi_node &&
             (all_arrived(gate) || (gate->is_channel && call && gate->member == 0))) {
    gate_wake_members(gate); // A receive from any rank sleeps without having arrived.
  }
}

static void begin_unchecked(struct gate *gate) {
  gate->has_skipped = gate->is_unchecked = true;
  if (gate->exchange) {
    gate_exchange_forget_timeout(gate);
  }
}

void gate_skip(struct gate *gate) {
  begin_unchecked(gate);
  gate->sync_seq += 2; // So our next line is not the one that a slow member may still be reading.
  atomic_store_explicit(&gate_area_members(gate->area)[gate->member].skipped,
                        GATE_HAS_SKIPPED | gate->sync_seq, memory_order_release);
}

void gate_finish_unchecked(struct gate *gate) {
  gate->is_unchecked = false;
  atomic_store_explicit(&gate_area_members(gate->area)[gate->member].finished, gate->sequence,
                        memory_order_release);
}

void gate_open_view(struct gate *view, const struct gate *gate) {
  *view = *gate;
  view->failure = NULL;
  if (gate->exchange) {
    gate_exchange_open(view);
  }
}

void gate_watch_call(struct gate *view, uint64_t sequence, uint32_t sync_seq,
                     const struct call *call) {
  view->sequence = sequence;
  view->sync_seq = sync_seq;
  view->call = *call;
  begin_unchecked(view);
}

void gate_close_view(struct gate *view) {
  gate_exchange_free(view->exchange);
  free(view->failure);
  *view = (struct gate){0};
}

// Blames the members whose call differs from the commonest call. If several calls are equally
// common, blames all members.
static void blame_minority(const struct gate *gate, struct failure *failure) {
  const struct call *calls = failure_calls(failure);
  int commonest = 0;
  int most_votes = 0;
  bool tie = false;
  for (int i = 0; i < gate->size && 2 * most_votes <= gate->size; i++) {
    int votes = 0;
    for (int j = i; j < gate->size; j++) {
      votes += call_equals(&calls[i], &calls[j]);
    }
    if (votes >= most_votes) {
      tie = votes == most_votes;
      most_votes = votes;
      commonest = i;
    }
  }
  for (int i = 0; i < gate->size; i++) {
    if (tie || !call_equals(&calls[i], &calls[commonest])) {
      failure_blame(failure, gate_rank(gate, i)->rank);
    }
  }
}

RARE static void fail_with_mismatch(struct gate *gate) {
  struct failure *failure = gate_new_failure(gate, FAILURE_MISMATCH);
  failure->has_calls = true;
  for (int member = 0; member < gate->size; member++) {
    failure_calls(failure)[member] = gate_line(gate, member)->call;
  }
  blame_minority(gate, failure);
  gate_fail(gate, failure);
}

// The failure of a later call does not affect a member that is still finishing an earlier call.
static inline bool failure_applies(const struct gate *gate) {
  uint64_t failed_at = atomic_load_explicit(&gate->area->failed_at, memory_order_acquire);
  return failed_at != 0 && failed_at <= gate->sequence;
}

// Where ended members are skipped, the judge has already said who has arrived.
RARE static bool poll_exchange(struct gate *gate) {
  return gate_exchange_poll(gate) && (gate->skips_ended || all_arrived(gate));
}

bool gate_poll(struct gate *gate) {
  if (gate->exchange ? !poll_exchange(gate)
                     : (gate->is_channel && !gate_channel_poll(gate)) || !all_arrived(gate)) {
    return false;
  }
  gate->waiting = false;
  // No member reads our other line any more. Fetching that line for writing now hides the cache
  // miss behind the work that comes before our next gate_publish.
  gate_prefetch_for_write(&gate->line_pairs[gate->member].lines[~gate->sync_seq & 1]);
  // A member that has given up may have changed its tensor while we were reading it. Such a member
  // posts its failure first, so this check catches the case.
  if (failure_applies(gate) && !gate->is_channel && gate_has_failed(gate)) {
    return false;
  }
  if (gate->differs) {
    fail_with_mismatch(gate);
  }
  return !gate->differs;
}

struct failure *gate_new_failure(const struct gate *gate, enum failure_kind kind) {
  struct failure *failure = failure_new(kind, gate->size, control.shared->world_size);
  failure->sequence = gate->sequence;
  failure->call = gate->call;
  return failure;
}

struct failure *gate_read_posted_failure(const struct gate *gate) {
  uint64_t deadline = clock_now() + CLOCK_SECOND;
  while (!atomic_load(&gate->area->failure_written)) {
    if (clock_now() > deadline) {
      struct failure *failure = gate_new_failure(gate, FAILURE_BACKEND);
      error_set(&failure->detail, "a member failed the call, and stopped before it said why");
      return failure;
    }
    nanosleep(&(struct timespec){.tv_nsec = 20 * CLOCK_MICROSECOND}, NULL);
  }
  return failure_copy(gate_area_failure(gate->area));
}

// Only the supervisor posts in the area of a channel between nodes, when it has proven a deadlock.
// The other end must agree to that failure like to any other, so it is taken out again.
static void take_failures_of_channel(struct gate *gate) {
  gate->failure = gate_channel_receive_failure(gate);
  if (!gate->failure && atomic_load(&gate->area->failure_written)) {
    struct failure *deadlock = gate_read_posted_failure(gate);
    atomic_store(&gate->area->failure_written, false);
    atomic_store(&gate->area->failed_at, 0);
    if (gate->waiting && deadlock->sequence == gate->sequence &&
        gate_channel_may_fail(gate, deadlock)) {
      gate->failure = deadlock;
    } else {
      free(deadlock);
    }
  }
}

RARE bool gate_has_failed(struct gate *gate) {
  if (gate->failure || !gate->area) {
    return gate->failure != NULL;
  }
  if (gate->is_channel && gate->is_multi_node) {
    take_failures_of_channel(gate);
  } else if (failure_applies(gate)) {
    gate->failure = gate_read_posted_failure(gate);
    if (gate->exchange) { // The supervisor may have posted it, and not passed it on.
      gate_exchange_report_failure(gate);
    }
  }
  return gate->failure != NULL;
}

RARE void gate_fail(struct gate *gate, struct failure *failure) {
  if (gate->failure || (gate->is_channel && !gate_channel_may_fail(gate, failure))) {
    free(failure);
    return;
  }
  bool is_shared = gate->area && !(gate->is_channel && gate->is_multi_node);
  if (is_shared && gate_area_fail(gate->area, failure)) {
    gate->failure = failure;
    gate->channel.has_posted_failure = true;
    gate_wake_members(gate);
    if (gate->exchange) {
      gate_exchange_report_failure(gate);
    }
  } else if (is_shared && gate_has_failed(gate)) {
    free(failure);
  } else {
    gate->failure = failure;
  }
}

RARE void gate_fail_here(struct gate *gate, enum failure_kind kind, const char *detail) {
  struct failure *failure = gate_new_failure(gate, kind);
  failure_blame(failure, control.self->rank);
  error_set(&failure->detail, "%s", detail);
  gate_fail(gate, failure);
}

// A dying process closes its descriptors a moment before its supervisor can see that it has ended.
// So this waits for up to 200 ms to see whether a member has died.
RARE void gate_fail_unless_died(struct gate *gate, const char *detail) {
  uint64_t deadline = clock_now() + 200 * CLOCK_MILLISECOND;
  while (gate->size > 1 && !gate_has_failed(gate) && clock_now() < deadline) {
    for (int member = 0; member < gate->size; member++) {
      int state = atomic_load(&gate_rank(gate, member)->state);
      if (state != RANK_RUNNING) {
        struct failure *failure = gate_new_failure(
            gate, state == RANK_EXITED ? FAILURE_PEER_EXITED : FAILURE_PEER_FAILED);
        failure_blame(failure, gate_rank(gate, member)->rank);
        gate_fail(gate, failure);
        return;
      }
    }
    nanosleep(&(struct timespec){.tv_nsec = CLOCK_MILLISECOND}, NULL);
  }
  gate_fail_here(gate, FAILURE_BACKEND, detail);
}

// With no death, either end of a lost connection may be at fault, so all members are blamed.
RARE void gate_note_error(struct gate *gate, const char *detail, bool suspects_peer) {
  if (gate->size == 1 || (!suspects_peer && !gate->is_unchecked)) {
    gate_fail_unless_died(gate, detail);
    return;
  }
  gate->error_noted_at = gate->error_noted_at ? gate->error_noted_at : clock_now();
  if (clock_now() - gate->error_noted_at < DEATH_TIMEOUT) {
    return;
  }
  if (!suspects_peer) {
    gate_fail_here(gate, FAILURE_BACKEND, detail);
    return;
  }
  struct failure *failure = gate_new_failure(gate, FAILURE_BACKEND);
  for (int member = 0; member < gate->size; member++) {
    failure_blame(failure, gate_rank(gate, member)->rank);
  }
  error_set(&failure->detail, "any of them may have caused what rank %d saw: %s",
            control.self->rank, detail);
  gate_fail(gate, failure);
}
