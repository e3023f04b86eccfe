// The supervisor holds the area of each such gate until the judge says that all nodes have left it.
// So the area of a ringing rank is always valid, and a message that is on its way finds it too.
#include "supervisor/node_gates.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "control/deadlock.h"
#include "control/doorbell.h"
#include "control/member_status.h"
#include "control/rank_runs.h"
#include "supervisor/judge.h"
#include "supervisor/rank_address.h"

// A message waits here if a rank holds the lock on the table of gates.
struct queued_message {
  struct shared_frame *frame;
  STAILQ_ENTRY(queued_message) next;
};

static STAILQ_HEAD(, queued_message) inbox = STAILQ_HEAD_INITIALIZER(inbox);
static uv_timer_t inbox_timer;
static uv_poll_t doorbell;
static int doorbell_descriptor = -1;

static void tell_judge(const union message *message) {
  if (peers.is_spoke) {
    peer_broadcast(message);
  } else {
    judge_receive(peers.layout.own, message);
  }
}

// Only a failure that is earlier than any before it is news. Calls that differ are none, since
// every node finds them in the exchange by itself.
static void report_failure(struct gate_area *area, struct field member_runs) {
  uint64_t failed_at = atomic_load(&area->failed_at);
  if (!atomic_load(&area->failure_written) || gate_area_failure(area)->has_calls ||
      (area->reported_failure && area->reported_failure <= failed_at)) {
    return;
  }
  area->reported_failure = failed_at;
  struct failure *failure = failure_copy(gate_area_failure(area));
  failure->sequence = failed_at;
  tell_judge(MESSAGE(gate_failed, .key = (long long)area->key, .member_runs = member_runs,
                     .failure = failure_field(failure)));
  free(failure);
}

// The first member's report of a slow wait stands for those of the node's other members.
static bool is_repeated(struct gate_area *area, const struct doorbell_request *request) {
  const struct gate_wait *wait = &request->wait;
  if (request->subject != DOORBELL_GATE_WAITS || wait->is_urgent || wait->is_overdue) {
    return false;
  }
  bool is_same = area->reported_wait == wait->sync_seq;
  area->reported_wait = wait->sync_seq;
  return is_same;
}

static void report_gate(const struct doorbell_request *request) {
  struct gate_area *area = gate_area_at(request->gate);
  if (is_repeated(area, request)) {
    return;
  }
  struct buffer runs = {0};
  for (int member = 0; member < area->size; member++) {
    rank_runs_append(&runs, control.shared->ranks[gate_area_members(area)[member].slot].rank);
  }
  long long key = (long long)area->key;
  report_failure(area, field_of_buffer(&runs));
  if (request->subject == DOORBELL_GATE_WAITS) {
    tell_judge(MESSAGE(gate_waits, .key = key, .member_runs = field_of_buffer(&runs),
                       .wait = field_of(&request->wait, sizeof request->wait)));
  } else if (request->subject == DOORBELL_GATE_LEFT) {
    tell_judge(MESSAGE(gate_left, .key = key, .member_runs = field_of_buffer(&runs),
                       .has_node_left = ++area->reported_leaves == area->holders - 1));
  }
  buffer_free(&runs);
}

void node_gates_read_doorbell(void) {
  struct doorbell_request request;
  while (read(doorbell_descriptor, &request, sizeof request) == sizeof request) {
    if (request.subject == DOORBELL_LISTENS) {
      rank_address_publish(request.slot);
    } else if (request.subject == DOORBELL_NEEDS_ADDRESS) {
      rank_address_find(request.slot);
    } else {
      report_gate(&request);
    }
  }
}

static void on_doorbell(uv_poll_t *poll, int status, int events) { node_gates_read_doorbell(); }

bool node_gates_start(struct error *error) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) < 0) {
    return error_set(error, "cannot make a pipe: %s", strerror(errno));
  }
  doorbell_descriptor = ends[0];
  control.shared->doorbell = ends[1];
  uv_timer_init(uv_default_loop(), &inbox_timer);
  uv_poll_init(uv_default_loop(), &doorbell, ends[0]); // also makes it non-blocking
  uv_poll_start(&doorbell, UV_READABLE, on_doorbell);
  return true;
}

// `area` is NULL if no rank of this node has come to the gate. The line is read last, because a
// member may arrive and then leave.
static struct member_state describe_member(struct gate_area *area, int member, int slot) {
  const struct rank_slot *rank = &control.shared->ranks[slot];
  uint64_t paused_until = member_status_paused_until(rank);
  uint64_t now = clock_now();
  struct member_state state = {.paused_for =
                                   paused_until ? now - size_min(paused_until, now) : CLOCK_NEVER,
                               .state = (uint8_t)atomic_load(&rank->state),
                               .is_stopped = atomic_load(&rank->stopped_since) != 0,
                               .is_waiting = atomic_load(&rank->last_call.waiting_since) != 0};
  if (area && member < area->size) {
    state.leave_reason = (uint8_t)atomic_load(&gate_area_members(area)[member].leave_reason);
    state.sync_seq = gate_area_latest(area, member);
    state.finished = atomic_load(&gate_area_members(area)[member].finished);
    state.progress = atomic_load(&gate_area_members(area)[member].progress);
    state.has_skipped = atomic_load(&gate_area_members(area)[member].skipped) != 0;
  }
  return state;
}

// Appends the ranks at both ends of the link that has been silent for longest, if there is one.
static void find_cut_link(uint64_t since, struct buffer *ends) {
  uint64_t longest = LINK_LEAST_SILENCE;
  for (int slot = 0; slot < control.shared->size; slot++) {
    const struct rank_slot *rank = &control.shared->ranks[slot];
    struct silent_link link = rank->silent_link;
    if (link.seen_at >= since && link.silent_for >= longest) {
      longest = link.silent_for;
      ends->length = 0;
      buffer_append(ends, (int[]){rank->rank, link.rank}, 2 * sizeof(int));
    }
  }
}

static void list_origins(struct failure *timeout, uint64_t since, struct buffer *origins) {
  deadlock_add_origins(timeout, since, NULL);
  for (int rank = 0; rank < timeout->world_size; rank++) {
    if (failure_has(timeout, FAILURE_ORIGINS, rank)) {
      buffer_append(origins, &rank, sizeof rank);
    }
  }
}

static void answer_query(struct gate_area *area, const struct message_query_gate *query) {
  struct buffer states = {0};
  struct buffer origins = {0};
  struct buffer cut_link = {0};
  struct failure *timeout = failure_new(FAILURE_TIMEOUT, 0, control.shared->world_size);
  bool any_is_late = false;
  for (size_t i = 0; i + 2 <= message_integer_count(query->members); i += 2) {
    int rank = message_integer_at(query->members, i + 1);
    int member = message_integer_at(query->members, i);
    if (control_find_slot(rank) < 0 || member < 0) {
      break;
    }
    struct member_state state = describe_member(area, member, control_find_slot(rank));
    buffer_append(&states, &state, sizeof state);
    if (query->overdue_seq != MESSAGE_NONE &&
        !gate_seq_reaches(state.sync_seq, (uint32_t)query->overdue_seq)) {
      failure_blame(timeout, rank);
      any_is_late = true;
    }
  }
  uint64_t since = clock_now() - size_min((uint64_t)query->timeout_ns, clock_now() - 1);
  if (any_is_late) {
    list_origins(timeout, since, &origins);
  }
  if (query->overdue_seq != MESSAGE_NONE) {
    find_cut_link(since, &cut_link);
  }
  // A member that has ended may have rung first, and its failure must be known before its end.
  uint32_t exchanged_seq = area ? atomic_load(&area->exchanged_seq) : 0;
  node_gates_read_doorbell();
  tell_judge(MESSAGE(gate_state, .key = query->key, .query_id = query->query_id,
                     .exchanged_seq = exchanged_seq, .members = field_of_buffer(&states),
                     .origins = field_of_buffer(&origins), .cut_link = field_of_buffer(&cut_link)));
  free(timeout);
  buffer_free(&states);
  buffer_free(&origins);
  buffer_free(&cut_link);
}

// Under the table's lock. A member that comes later must find the failure, so this makes the area.
// If the control memory is full, that member will fail for that reason instead.
static struct gate_area *open_area(const struct message_gate_failed *message) {
  struct buffer members = {0};
  struct gate_area *area = NULL;
  if (rank_runs_expand(message->member_runs, &members) && members.length > 0) {
    int *slots = (int *)members.data;
    int size = (int)(members.length / sizeof(int));
    for (int member = 0; member < size; member++) {
      slots[member] = control_find_slot(slots[member]);
    }
    area = gate_area_open((uint64_t)message->key, slots, size, gate_multi_node_buffer_bytes(size),
                          false);
  }
  buffer_free(&members);
  return area;
}

static void post_failure(struct gate_area *area, const struct message_gate_failed *message) {
  struct failure *failure = failure_read(message->failure, area->size, control.shared->world_size);
  if (failure) {
    (void)gate_area_fail(area, failure);
    area->reported_failure = failure->sequence;
  }
  free(failure);
}

// The lines of a synchronisation that skips ended members say only who has arrived.
static void let_pass(struct gate_area *area, const struct message_gate_passed *message) {
  uint32_t sync_seq = (uint32_t)message->sync_seq;
  size_t next_absent = 0;
  for (int member = 0; member < area->size; member++) {
    struct gate_line *line = &gate_area_line_pairs(area)[member].lines[sync_seq & 1];
    if (next_absent < message_integer_count(message->absent) &&
        message_integer_at(message->absent, next_absent) == member) {
      next_absent++;
    } else if (!control_is_local(gate_area_members(area)[member].slot)) {
      atomic_store(&line->sync_seq, sync_seq);
    }
  }
  atomic_store(&area->exchanged_seq, sync_seq);
}

// The key is the first field of every message of the judge. Returns false if the table is locked.
static bool carry_out(const union message *message) {
  if (!gate_area_lock_briefly()) {
    return false;
  }
  struct gate_area *area = message->type == MESSAGE_GATE_FAILED
                               ? open_area(&message->gate_failed)
                               : gate_area_find((uint64_t)message->gate_closed.key);
  gate_area_unlock();
  if (message->type == MESSAGE_QUERY_GATE) {
    answer_query(area, &message->query_gate);
    return true;
  }
  if (area && message->type == MESSAGE_GATE_FAILED) {
    post_failure(area, &message->gate_failed);
  } else if (area && message->type == MESSAGE_GATE_PASSED) {
    let_pass(area, &message->gate_passed);
  } else if (area && message->type == MESSAGE_TIMEOUT_DECLINED) {
    uint64_t now = clock_now();
    atomic_store(&area->ask_again_at, clock_add(now, (uint64_t)message->timeout_declined.delay_ns));
    atomic_store(&area->declined_at, now);
  } else if (area && message->type == MESSAGE_GATE_CLOSED) {
    gate_area_release_hold(area);
  }
  control_wake_all();
  return true;
}

static void read_inbox(uv_timer_t *timer) {
  for (struct queued_message *first; (first = STAILQ_FIRST(&inbox));) {
    union message message = shared_frame_message(first->frame);
    if (!carry_out(&message)) {
      uv_timer_start(&inbox_timer, read_inbox, 1, 0);
      return;
    }
    STAILQ_REMOVE_HEAD(&inbox, next);
    shared_frame_release(first->frame);
    free(first);
  }
}

// The hub's own messages wait for the loop, so that the judge is never entered from within itself.
void node_gates_receive(const union message *message) {
  struct queued_message *queued = memory_zeroed(1, sizeof *queued);
  queued->frame = shared_frame_new(message);
  STAILQ_INSERT_TAIL(&inbox, queued, next);
  if (peers.is_spoke) {
    read_inbox(NULL);
  } else {
    uv_timer_start(&inbox_timer, read_inbox, 0, 0);
  }
}
