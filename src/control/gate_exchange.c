// The exchange between leaders, and a member's questions to the hub.
#include "control/gate_exchange.h"

#include <stdlib.h>

#include "base/clock.h"
#include "control/gate_lines.h"
#include "control/mailbox.h"

// A wait that is shorter than this is not reported, so the hub's traffic follows time and not the
// number of calls.
#define SLOW_WAIT (100 * CLOCK_MILLISECOND)
// The hub waits for up to a second for a silent node, twice. If it has not answered after this
// long, then it is silent itself.
#define JUDGE_TIMEOUT (4 * CLOCK_SECOND)

// The gate's nodes are numbered in the order of their first members.
struct gate_exchange {
  int node_count, own_node;
  int *members;     // sorted by node
  int *node_starts; // where each node's members start in `members`, with one more entry for the end
  bool is_leader;
  struct mailbox *mailbox; // the leader's

  int arrived; // how many of this node's members are known to have arrived
  int step;    // we hold the lines of 2^step nodes
  bool has_sent;

  uint32_t reported_seq; // the synchronisation of the latest wait that we have reported
  uint64_t reported_at;
  uint64_t overdue_at; // when we told the hub that this wait has timed out, or 0
};

static int first_member(const struct gate_exchange *exchange, int node) {
  return exchange->members[exchange->node_starts[node]];
}

// The nodes whose lines we hold are those at the distances from 0 up. Where the number of nodes is
// a power of two, each step is a swap between two of them, whose packets acknowledge each other.
static int node_at(const struct gate_exchange *exchange, int distance) {
  int count = exchange->node_count;
  if ((count & (count - 1)) == 0) {
    return exchange->own_node ^ abs(distance);
  }
  return (exchange->own_node + distance + count) % count;
}

static int leader_slot_at(const struct gate *gate, int distance) {
  return gate->member_slots[first_member(gate->exchange, node_at(gate->exchange, distance))];
}

static void sort_members(const struct gate *gate, struct gate_exchange *exchange) {
  int *numbers = memory_zeroed((size_t)control.shared->node_count, sizeof *numbers); // from 1
  int *starts = memory_zeroed((size_t)gate->size + 2, sizeof *starts);
  for (int member = 0; member < gate->size; member++) {
    int *number = &numbers[gate_rank(gate, member)->node];
    *number = *number ? *number : ++exchange->node_count;
    starts[*number + 1]++;
  }
  for (int node = 1; node <= exchange->node_count; node++) {
    starts[node + 1] += starts[node];
  }
  exchange->members = memory_zeroed((size_t)gate->size, sizeof *exchange->members);
  for (int member = 0; member < gate->size; member++) {
    exchange->members[starts[numbers[gate_rank(gate, member)->node]]++] = member;
  }
  exchange->node_starts = starts;
  exchange->own_node = numbers[control.self->node] - 1;
  free(numbers);
}

void gate_exchange_open(struct gate *gate) {
  struct gate_exchange *exchange = gate->exchange = memory_zeroed(1, sizeof *exchange);
  sort_members(gate, exchange);
  exchange->is_leader = first_member(exchange, exchange->own_node) == gate->member;
  if (exchange->is_leader && !gate->skips_ended) {
    rank_link_lock();
    for (int distance = 1; distance < exchange->node_count; distance *= 2) {
      (void)rank_link_is_ready(leader_slot_at(gate, -distance));
    }
    rank_link_unlock();
  }
}

void gate_exchange_report_failure(const struct gate *gate) {
  doorbell_ring(
      &(struct doorbell_request){DOORBELL_GATE_FAILED, .gate = gate_area_offset(gate->area)});
}

// A group may outlive its world, whose supervisor and links are then gone.
void gate_exchange_close(struct gate *gate) {
  rank_link_lock();
  mailbox_close(gate->key);
  rank_link_unlock();
  if (gate->area && gate->control == control.shared) {
    doorbell_ring(
        &(struct doorbell_request){DOORBELL_GATE_LEFT, .gate = gate_area_offset(gate->area)});
  }
  gate_exchange_free(gate->exchange);
}

void gate_exchange_free(struct gate_exchange *exchange) {
  if (exchange) {
    free(exchange->members);
    free(exchange->node_starts);
    free(exchange);
  }
}

void gate_exchange_forget_timeout(struct gate *gate) { gate->exchange->overdue_at = 0; }

static bool has_node_arrived(struct gate *gate) {
  struct gate_exchange *exchange = gate->exchange;
  const int *starts = &exchange->node_starts[exchange->own_node];
  while (starts[0] + exchange->arrived < starts[1] &&
         gate_area_reached(gate->area, exchange->members[starts[0] + exchange->arrived],
                           gate->sync_seq)) {
    exchange->arrived++;
  }
  return starts[0] + exchange->arrived == starts[1];
}

static void report(struct gate *gate, struct gate_wait wait, uint64_t now) {
  wait.sequence = gate->sequence;
  wait.call = gate->call;
  wait.sync_seq = gate_awaited_seq(gate);
  wait.is_unchecked = gate->is_unchecked;
  wait.is_inside = !gate->is_unchecked && (gate->busy || !gate->comparing);
  wait.skips_ended = gate->skips_ended;
  gate->exchange->reported_seq = wait.sync_seq;
  gate->exchange->reported_at = now;
  doorbell_ring(&(struct doorbell_request){DOORBELL_GATE_WAITS,
                                           .gate = gate_area_offset(gate->area), .wait = wait});
}

// A leader may have died, and the members must agree on who has. So the hub decides a
// synchronisation that skips the members that have ended.
void gate_exchange_begin(struct gate *gate) {
  struct gate_exchange *exchange = gate->exchange;
  exchange->arrived = exchange->step = 0;
  exchange->has_sent = false;
  gate_exchange_forget_timeout(gate);
  if (gate->skips_ended) {
    report(gate, (struct gate_wait){.is_urgent = true}, clock_now());
  } else if (!exchange->is_leader && has_node_arrived(gate)) {
    int slot = leader_slot_at(gate, 0);
    control_wake(slot / 32, UINT32_C(1) << slot % 32);
  }
}

// How many nodes' lines travel in the current step.
static int nodes_in_step(const struct gate_exchange *exchange) {
  int held = 1 << exchange->step;
  return held < exchange->node_count - held ? held : exchange->node_count - held;
}

static void send_lines(const struct gate *gate, int slot) {
  static struct buffer lines;
  const struct gate_exchange *exchange = gate->exchange;
  size_t run_offset = SIZE_MAX;
  lines.length = 0;
  for (int distance = 0; distance < nodes_in_step(exchange); distance++) {
    const int *starts = &exchange->node_starts[node_at(exchange, distance)];
    for (int i = starts[0]; i < starts[1]; i++) {
      gate_lines_append(gate, exchange->members[i], &lines, &run_offset);
    }
  }
  rank_link_send(slot, MESSAGE(gate_lines, .key = (long long)gate->key, .sync_seq = gate->sync_seq,
                               .step = exchange->step, .lines = field_of_buffer(&lines)));
}

static bool read_lines(const struct gate *gate, const struct mail *mail) {
  const struct gate_exchange *exchange = gate->exchange;
  struct gate_lines_reader reader = {mail->lines, mail->lines + mail->bytes};
  int held = 1 << exchange->step;
  bool ok = mail->slot == leader_slot_at(gate, held);
  for (int distance = held; distance < held + nodes_in_step(exchange); distance++) {
    const int *starts = &exchange->node_starts[node_at(exchange, distance)];
    for (int i = starts[0]; ok && i < starts[1]; i++) {
      ok = gate_lines_read(gate, exchange->members[i], &reader);
    }
  }
  return ok;
}

// Lines are sent only on an established link. So once we have passed the gate they are with the
// kernel, and arrive even if we are killed.
static bool take_step(struct gate *gate) {
  struct gate_exchange *exchange = gate->exchange;
  int receiver = leader_slot_at(gate, -(1 << exchange->step));
  if (!exchange->has_sent && rank_link_is_ready(receiver)) {
    send_lines(gate, receiver);
    exchange->has_sent = true;
  }
  if (!exchange->mailbox) {
    exchange->mailbox = mailbox_open(gate->key);
  }
  if (STAILQ_EMPTY(&exchange->mailbox->mail) || !exchange->has_sent) {
    rank_link_poll();
  }
  struct mail *mail = NULL;
  if (exchange->has_sent) {
    mail = mailbox_take(exchange->mailbox, gate->sync_seq, (uint64_t)exchange->step);
  }
  bool has_lines = mail && read_lines(gate, mail);
  free(mail);
  return has_lines;
}

static bool lead(struct gate *gate) {
  struct gate_exchange *exchange = gate->exchange;
  rank_link_lock();
  while (1 << exchange->step < exchange->node_count && take_step(gate)) {
    exchange->step++;
    exchange->has_sent = false;
  }
  rank_link_unlock();
  if (1 << exchange->step < exchange->node_count) {
    return false;
  }
  atomic_store(&gate->area->exchanged_seq, gate->sync_seq);
  atomic_thread_fence(memory_order_seq_cst);
  gate_wake_members(gate);
  return true;
}

bool gate_exchange_poll(struct gate *gate) {
  if (atomic_load_explicit(&gate->area->exchanged_seq, memory_order_acquire) == gate->sync_seq) {
    return true;
  }
  return !gate_has_failed(gate) && gate->exchange->is_leader && !gate->skips_ended &&
         has_node_arrived(gate) && lead(gate);
}

static bool has_any_member_gone(const struct gate *gate) {
  for (int member = 0; member < gate->size; member++) {
    if (atomic_load(&gate_rank(gate, member)->state) != RANK_RUNNING ||
        atomic_load(&gate_area_members(gate->area)[member].leave_reason) > GATE_DROPPED) {
      return true;
    }
  }
  return false;
}

static void fail_without_judge(struct gate *gate, uint64_t timeout) {
  struct failure *failure = gate_new_failure(gate, FAILURE_TIMEOUT);
  failure->seconds = (double)timeout / 1e9;
  error_set(&failure->detail, "the job's first node does not answer");
  for (int member = 0; member < gate->size; member++) {
    if (gate_rank(gate, member)->node == control.shared->hub_node) {
      failure_blame(failure, gate_rank(gate, member)->rank);
      failure_add(failure, FAILURE_ORIGINS, gate_rank(gate, member)->rank);
    }
  }
  gate_fail(gate, failure);
}

// A library passes data between neighbours, which need not be partners in the exchange. Links to
// them show whether the network between their hosts works.
static void link_neighbours(const struct gate *gate) {
  const struct gate_exchange *exchange = gate->exchange;
  int next = (exchange->own_node + 1) % exchange->node_count;
  rank_link_lock();
  (void)rank_link_is_ready(gate->member_slots[first_member(exchange, next)]);
  rank_link_unlock();
}

static uint64_t report_overdue(struct gate *gate, struct gate_wait wait, uint64_t now) {
  struct gate_exchange *exchange = gate->exchange;
  uint64_t due = exchange->overdue_at + JUDGE_TIMEOUT;
  bool was_declined = atomic_load(&gate->area->declined_at) > exchange->overdue_at;
  if (was_declined) {
    due = atomic_load(&gate->area->ask_again_at);
  }
  if (exchange->overdue_at && now < due) {
    return due;
  }
  if (exchange->overdue_at && !was_declined) {
    fail_without_judge(gate, wait.timeout);
    return now;
  }
  exchange->overdue_at = now;
  report(gate, wait, now);
  return now + JUDGE_TIMEOUT;
}

uint64_t gate_exchange_report_wait(struct gate *gate, struct gate_wait wait, uint64_t waited) {
  const struct gate_exchange *exchange = gate->exchange;
  uint64_t now = clock_now();
  if (gate->busy && exchange->is_leader && waited >= SLOW_WAIT) {
    link_neighbours(gate);
  }
  if (wait.is_overdue) {
    return report_overdue(gate, wait, now);
  }
  if (exchange->reported_at && exchange->reported_seq == gate_awaited_seq(gate)) {
    return CLOCK_NEVER; // The hub watches that wait from now on.
  }
  uint64_t due = size_max(now - waited, exchange->reported_at) + SLOW_WAIT;
  wait.is_urgent = has_any_member_gone(gate);
  if (wait.is_urgent || now >= due) {
    report(gate, wait, now);
    return CLOCK_NEVER;
  }
  return due;
}
