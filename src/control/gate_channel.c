// An end may time out just as the other arrives. On one node, a compare-and-swap decides which of
// the two came first.
//
// Between nodes the receiver decides. The sender sends its line, and the receiver answers with its
// own once it has let the synchronisation pass. So the receiver can give up at any time. A sender
// whose line is on its way must ask to withdraw it, and the receiver's mailbox answers that.
#include "control/gate_channel.h"

#include <stdlib.h>

#include "base/clock.h"
#include "control/gate_lines.h"
#include "control/mailbox.h"

// A receiver whose host has our request, and that does not answer for this long, has been stopped.
// It will read the request before it looks at our line.
#define WITHDRAW_TIMEOUT CLOCK_SECOND

// These bits mark `decided` and `repeats` in an area.
#define FAILING (UINT64_C(1) << 32)
#define SEALED (UINT64_C(1) << 63)

enum { SENDER, RECEIVER };

static int other_member(const struct gate *gate) { return 1 - gate->member; }
static int other_slot(const struct gate *gate) { return gate->member_slots[other_member(gate)]; }

static struct mailbox *mailbox_of(struct gate *gate) {
  if (!gate->channel.mailbox) {
    gate->channel.mailbox = mailbox_open(gate->channel.key);
  }
  return gate->channel.mailbox;
}

// An area between nodes has no room for buffers, since only one process reads them.
void gate_channel_open(struct gate *gate) {
  if (gate->is_multi_node && !gate->channel.buffers) {
    gate->channel.buffers = memory_resize(NULL, 4 * gate->buffer_bytes);
  }
  if (gate->is_multi_node) {
    gate->buffers = gate->channel.buffers;
  }
}

bool gate_channel_take_repeat(struct gate *gate) {
  if (gate->channel.repeats > 0) {
    gate->failure = failure_copy(gate->channel.repeated);
  }
  return gate->channel.repeats > 0;
}

static void release_unread(struct gate *gate) {
  if (gate->channel.unread) {
    gate_area_release(gate->channel.unread, gate->member, GATE_RESET);
    gate->channel.unread = NULL;
  }
}

// An end that polls with a timeout fails one generation after another, which the other end has not
// come to. We keep the first such area, count the later failures in it, and free their own areas.
// The other end seals the count when it leaves the kept area.
static bool count_as_repeat(struct gate *gate) {
  struct gate_area *unread = gate->channel.unread;
  if (!unread || !failure_repeats(gate_area_failure(unread), gate->failure)) {
    return false;
  }
  uint64_t repeats = atomic_load(&unread->repeats);
  return !(repeats & SEALED) &&
         atomic_compare_exchange_strong(&unread->repeats, &repeats, repeats + 1);
}

static void leave_local_area(struct gate *gate) {
  struct gate_area *area = gate->area;
  if (count_as_repeat(gate)) {
    gate_area_release(area, other_member(gate), GATE_RESET);
    gate_area_release(area, gate->member, GATE_RESET);
    return;
  }
  release_unread(gate);
  if (gate->channel.has_posted_failure) {
    gate->channel.unread = area;
    return;
  }
  gate->channel.repeats = atomic_exchange(&area->repeats, SEALED) & ~SEALED;
  free(gate->channel.repeated);
  gate->channel.repeated = gate->channel.repeats > 0 ? failure_copy(gate_area_failure(area)) : NULL;
  gate_area_release(area, gate->member, GATE_RESET);
}

void gate_channel_renew(struct gate *gate) {
  if (gate->is_multi_node) {
    rank_link_lock();
    mailbox_renew(mailbox_of(gate));
    rank_link_unlock();
  }
  if (gate->area && gate->is_multi_node) {
    gate_area_release(gate->area, gate->member, GATE_RESET);
  } else if (gate->area) {
    leave_local_area(gate);
  } else if (gate->channel.repeats > 0) {
    gate->channel.repeats--;
  }
  gate->channel.generation++;
  gate->channel.sent_seq = 0;
  gate->channel.has_posted_failure = false;
}

void gate_channel_close(struct gate *gate, enum gate_leave_reason leave_reason) {
  if (gate->channel.mailbox && gate->control == control.shared) {
    rank_link_lock();
    rank_link_send(other_slot(gate), MESSAGE(channel_left, .key = (long long)gate->channel.key,
                                             .reason = leave_reason));
    mailbox_close(gate->channel.key);
    rank_link_unlock();
  }
  release_unread(gate);
  free(gate->channel.repeated);
  free(gate->channel.buffers);
}

static void send_line(struct gate *gate) {
  static struct buffer lines;
  lines.length = 0;
  gate_lines_append(gate, gate->member, &lines, &(size_t){SIZE_MAX});
  rank_link_send(other_slot(gate),
                 MESSAGE(gate_lines, .key = (long long)gate->channel.key,
                         .sync_seq = gate->sync_seq, .step = (long long)gate->channel.generation,
                         .lines = field_of_buffer(&lines)));
  gate->channel.sent_seq = gate->sync_seq;
}

// Returns whether the other end's line for our synchronisation is in the area.
static bool receive_line(struct gate *gate) {
  struct mail *mail = mailbox_take(mailbox_of(gate), gate->sync_seq, gate->channel.generation);
  if (mail && mail->slot == other_slot(gate)) {
    struct gate_lines_reader reader = {mail->lines, mail->lines + mail->bytes};
    (void)gate_lines_read(gate, other_member(gate), &reader);
  }
  free(mail);
  return gate_area_reached(gate->area, other_member(gate), gate->sync_seq);
}

// The failure of a later send does not affect an end that is still finishing an earlier one.
static const struct failure *other_failure(struct gate *gate) {
  const struct failure *failure = mailbox_failure(mailbox_of(gate));
  return failure && failure->sequence <= gate->sequence ? failure : NULL;
}

static bool poll_other_node(struct gate *gate) {
  rank_link_lock();
  if (gate->member == SENDER && gate->channel.sent_seq != gate->sync_seq && !other_failure(gate) &&
      rank_link_is_ready(other_slot(gate))) {
    send_line(gate);
  }
  rank_link_poll();
  bool passes = (gate->member == SENDER || !other_failure(gate)) && receive_line(gate);
  if (passes && gate->channel.sent_seq != gate->sync_seq) {
    mailbox_of(gate)->accepted = gate->sync_seq;
    send_line(gate);
  } else if (!passes && other_failure(gate)) {
    gate->failure = failure_copy(other_failure(gate));
  }
  rank_link_unlock();
  return passes;
}

// Proposes how the synchronisation that we wait for ends. Returns whether it passes.
static bool decide(struct gate *gate, bool should_pass) {
  uint64_t decided = (uint32_t)(gate->sync_seq - 1);
  uint64_t proposed = should_pass ? gate->sync_seq : decided | FAILING;
  if (atomic_compare_exchange_strong(&gate->area->decided, &decided, proposed)) {
    return should_pass;
  }
  return (uint32_t)decided == gate->sync_seq;
}

bool gate_channel_poll(struct gate *gate) {
  if (gate->is_multi_node) {
    return poll_other_node(gate);
  }
  if (!gate_area_reached(gate->area, other_member(gate), gate->sync_seq)) {
    return false;
  }
  uint64_t failed_at = atomic_load(&gate->area->failed_at);
  if (decide(gate, failed_at == 0 || failed_at > gate->sequence)) {
    return true;
  }
  gate->failure = gate_read_posted_failure(gate);
  return false;
}

static void send_failure(struct gate *gate, const struct failure *failure, bool withdraws) {
  rank_link_send(other_slot(gate),
                 MESSAGE(channel_failed, .key = (long long)gate->channel.key,
                         .generation = (long long)gate->channel.generation,
                         .withdrawn_sync_seq = withdraws ? (long long)gate->sync_seq : MESSAGE_NONE,
                         .failure = failure_field(failure)));
}

// While the network is down we cannot know whether our line has been accepted. So this waits for
// the link to recover, for as long as a silent node is waited for.
static void await_withdrawal(struct gate *gate) {
  int slot = other_slot(gate);
  uint64_t deadline = clock_now() + control.shared->heartbeat;
  for (bool is_last = false; !is_last;) {
    uint32_t generation = control_prepare_sleep();
    uint64_t now = clock_now();
    is_last = now >= deadline || rank_link_is_closed(slot);
    rank_link_poll();
    if (receive_line(gate) || other_failure(gate) || mailbox_of(gate)->is_withdrawn) {
      return;
    }
    if (rank_link_has_delivered(slot) ||
        atomic_load(&control.shared->ranks[slot].state) != RANK_RUNNING) {
      deadline = size_min(deadline, now + WITHDRAW_TIMEOUT);
    }
    rank_link_unlock();
    rank_link_before_sleep();
    control_sleep(generation, is_last ? now : now + 10 * CLOCK_MILLISECOND);
    rank_link_lock();
  }
}

static bool may_fail_between_nodes(struct gate *gate, const struct failure *failure) {
  rank_link_lock();
  rank_link_poll();
  bool has_line_out = gate->area && gate->waiting && gate->channel.sent_seq == gate->sync_seq;
  if (!other_failure(gate) && !(has_line_out && receive_line(gate))) {
    send_failure(gate, failure, has_line_out);
    if (has_line_out) {
      await_withdrawal(gate);
    }
  }
  bool has_passed = has_line_out && receive_line(gate);
  if (!has_passed && other_failure(gate)) {
    gate->failure = failure_copy(other_failure(gate));
  }
  rank_link_unlock();
  return !has_passed && !gate->failure;
}

bool gate_channel_may_fail(struct gate *gate, const struct failure *failure) {
  if (gate->is_multi_node) {
    return may_fail_between_nodes(gate, failure);
  }
  return !gate->waiting || !decide(gate, false);
}

struct failure *gate_channel_receive_failure(struct gate *gate) {
  rank_link_lock();
  rank_link_poll();
  bool has_passed = gate->waiting && gate->member == SENDER && receive_line(gate);
  const struct failure *failure = has_passed ? NULL : other_failure(gate);
  struct failure *copy = failure ? failure_copy(failure) : NULL;
  atomic_store(&gate_area_members(gate->area)[other_member(gate)].leave_reason,
               (int)mailbox_of(gate)->peer_leave_reason);
  rank_link_unlock();
  return copy;
}

bool gate_channel_has_send(struct gate *gate) {
  if (gate->is_multi_node) {
    rank_link_lock();
    bool has_news = mailbox_has_news(gate->channel.key, gate->sync_seq + 1);
    rank_link_unlock();
    return has_news;
  }
  if (!gate->area && !gate->failure) {
    gate->sequence++; // A failure to attach is one of the next call.
    (void)gate_attach(gate);
    gate->sequence--;
  }
  return gate->failure ||
         (gate->area && (gate_area_reached(gate->area, SENDER, gate->sync_seq + 1) ||
                         atomic_load(&gate->area->failed_at)));
}
