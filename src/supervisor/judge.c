// The judge's record of each gate, its queries to the nodes, and the delivery of its verdicts.
#include "supervisor/judge.h"

#include <search.h>
#include <stdlib.h>

#include "base/clock.h"
#include "control/gate_area.h"
#include "control/rank_runs.h"
#include "supervisor/checker.h"
#include "supervisor/judge_state.h"

// A node that has not answered after this long is silent.
#define ANSWER_TIMEOUT_MS 1000
// Only a query that may end a wait follows the one before it sooner than this.
#define QUERY_INTERVAL (100 * CLOCK_MILLISECOND)

static void *gates_by_key;
static LIST_HEAD(, judged_gate) gates;

static struct judged_gate *find_gate(int64_t key) {
  struct judged_gate **found = tfind(&key, &gates_by_key, key_compare);
  return found ? *found : NULL;
}

static void list_nodes(struct judged_gate *gate) {
  int *numbers = memory_zeroed((size_t)control.shared->node_count, sizeof *numbers); // from 1
  gate->nodes = memory_zeroed(size_min((size_t)gate->size, (size_t)control.shared->node_count),
                              sizeof *gate->nodes);
  for (int member = 0; member < gate->size; member++) {
    int node = control.shared->ranks[control_find_slot(gate->ranks[member])].node;
    numbers[node] = numbers[node] ? numbers[node] : ++gate->node_count;
    gate->node_of_member[member] = numbers[node] - 1;
    struct judged_node *entry = &gate->nodes[numbers[node] - 1];
    entry->node = node;
    buffer_append(&entry->members, (int[]){member, gate->ranks[member]}, 2 * sizeof(int));
  }
  free(numbers);
}

// Returns NULL if the list of members is nonsense.
static struct judged_gate *open_gate(int64_t key, struct field member_runs) {
  struct judged_gate *gate = find_gate(key);
  struct buffer ranks = {0};
  if (gate || !rank_runs_expand(member_runs, &ranks) || ranks.length == 0) {
    buffer_free(&ranks);
    return gate;
  }
  gate = memory_zeroed(1, sizeof *gate);
  gate->key = key;
  buffer_append(&gate->member_runs, member_runs.data, member_runs.length);
  gate->size = (int)(ranks.length / sizeof(int));
  gate->ranks = (int *)ranks.data;
  gate->node_of_member = memory_zeroed((size_t)gate->size, sizeof *gate->node_of_member);
  gate->states = memory_zeroed((size_t)gate->size, sizeof *gate->states);
  list_nodes(gate);
  uv_timer_init(uv_default_loop(), &gate->timer);
  gate->timer.data = gate;
  (void)tsearch(gate, &gates_by_key, key_compare);
  LIST_INSERT_HEAD(&gates, gate, all);
  return gate;
}

static void free_gate(uv_handle_t *timer) {
  struct judged_gate *gate = timer->data;
  for (int i = 0; i < gate->node_count; i++) {
    buffer_free(&gate->nodes[i].members);
  }
  buffer_free(&gate->member_runs);
  buffer_free(&gate->waits);
  buffer_free(&gate->origins);
  buffer_free(&gate->cut_link);
  free(gate->nodes);
  free(gate->ranks);
  free(gate->node_of_member);
  free(gate->states);
  free(gate->verdict);
  free(gate);
}

static bool is_lost(const struct judged_node *node) {
  return node->node != peers.layout.own && !peers.all[node->node].link.open;
}

static void send_to(const struct judged_node *node, const union message *message) {
  if (node->node == peers.layout.own) {
    node_gates_receive(message);
  } else {
    link_send(&peers.all[node->node].link, message);
  }
}

static void send_to_all(const struct judged_gate *gate, const union message *message) {
  for (int i = 0; i < gate->node_count; i++) {
    send_to(&gate->nodes[i], message);
  }
}

static void close_gate(struct judged_gate *gate) {
  send_to_all(gate, MESSAGE(gate_closed, .key = gate->key));
  (void)tdelete(gate, &gates_by_key, key_compare);
  LIST_REMOVE(gate, all);
  uv_close((uv_handle_t *)&gate->timer, free_gate);
}

static void send_failure(struct judged_gate *gate, struct judged_node *node,
                         const struct failure *failure) {
  if (!node->has_verdict && !node->has_left) {
    send_to(node, MESSAGE(gate_failed, .key = gate->key,
                          .member_runs = field_of_buffer(&gate->member_runs),
                          .failure = failure_field(failure)));
  }
  node->has_verdict = true;
}

static void fail_gate(struct judged_gate *gate, const struct failure *failure) {
  gate->failed_at =
      gate->failed_at ? size_min(gate->failed_at, failure->sequence) : failure->sequence;
  for (int i = 0; i < gate->node_count; i++) {
    send_failure(gate, &gate->nodes[i], failure);
    gate->nodes[i].has_verdict = gate->nodes[i].is_overdue = false;
  }
}

static bool is_open(const struct judged_gate *gate, const struct judged_wait *wait) {
  return wait->is_open && (!gate->failed_at || wait->wait.sequence < gate->failed_at);
}

static struct judged_wait *wait_at(const struct judged_gate *gate, size_t position) {
  return (struct judged_wait *)gate->waits.data + position;
}

static size_t count_waits(const struct judged_gate *gate) {
  return gate->waits.length / sizeof(struct judged_wait);
}

static void drop_closed_waits(struct judged_gate *gate) {
  size_t kept = 0;
  for (size_t position = 0; position < count_waits(gate); position++) {
    if (is_open(gate, wait_at(gate, position))) {
      *wait_at(gate, kept++) = *wait_at(gate, position);
    }
  }
  gate->waits.length = kept * sizeof(struct judged_wait);
}

static bool has_open_wait(const struct judged_gate *gate) {
  size_t position = 0;
  while (position < count_waits(gate) && !is_open(gate, wait_at(gate, position))) {
    position++;
  }
  return position < count_waits(gate);
}

static void end_query(struct judged_gate *gate);
static void begin_query(struct judged_gate *gate);

static void on_answers_overdue(uv_timer_t *timer) { end_query(timer->data); }
static void on_query_due(uv_timer_t *timer) { begin_query(timer->data); }

static void start_timer(struct judged_gate *gate) {
  uint64_t delay = gate->next_query_at - size_min(gate->next_query_at, clock_now());
  uv_timer_start(&gate->timer, on_query_due, delay / CLOCK_MILLISECOND, 0);
}

static void schedule_query(struct judged_gate *gate, bool is_urgent) {
  uint64_t due = is_urgent ? 1 : gate->asked_at + QUERY_INTERVAL;
  if (!has_open_wait(gate) || (gate->next_query_at && gate->next_query_at <= due)) {
    return;
  }
  gate->next_query_at = due;
  if (gate->owed_answers == 0) {
    start_timer(gate);
  }
}

static void ask(struct judged_gate *gate, struct judged_node *node,
                const struct gate_wait *overdue) {
  node->owes_answer = true;
  gate->owed_answers++;
  send_to(node, MESSAGE(query_gate, .key = gate->key, .query_id = gate->query_id,
                        .members = field_of_buffer(&node->members),
                        .overdue_seq = overdue ? (long long)overdue->sync_seq : MESSAGE_NONE,
                        .timeout_ns = overdue ? (long long)overdue->timeout : 0));
}

static void begin_query(struct judged_gate *gate) {
  const struct gate_wait *overdue = NULL;
  for (size_t position = 0; position < count_waits(gate); position++) {
    struct judged_wait *wait = wait_at(gate, position);
    wait->is_asked = true;
    if (!overdue && is_open(gate, wait) && wait->wait.is_overdue) {
      overdue = &wait->wait;
    }
  }
  gate->query_id++;
  gate->asked_at = clock_now();
  gate->next_query_at = 0;
  gate->origins.length = gate->cut_link.length = 0;
  for (int i = 0; i < gate->node_count; i++) {
    gate->nodes[i].is_known = false;
    if (!is_lost(&gate->nodes[i])) {
      ask(gate, &gate->nodes[i], overdue);
    }
  }
  uv_timer_start(&gate->timer, on_answers_overdue, gate->owed_answers ? ANSWER_TIMEOUT_MS : 0, 0);
}

// A member that comes late must get the error too, even if a member that has it tells it to come.
// So the late members' nodes get a timeout first, and the others once those have answered a query.
static void fail_late_nodes_first(struct judged_gate *gate, struct failure *timeout,
                                  uint32_t sync_seq) {
  gate->verdict = timeout;
  gate->query_id++;
  for (int member = 0; member < gate->size; member++) {
    struct judged_node *node = &gate->nodes[gate->node_of_member[member]];
    if (node->is_known && !node->has_verdict && !verdict_has_reached(gate, member, sync_seq)) {
      send_failure(gate, node, timeout);
      ask(gate, node, NULL);
    }
  }
  uv_timer_start(&gate->timer, on_answers_overdue, gate->owed_answers ? ANSWER_TIMEOUT_MS : 0, 0);
}

static void let_pass(struct judged_gate *gate, uint32_t sync_seq) {
  struct buffer absent = {0};
  for (int member = 0; member < gate->size; member++) {
    if (!verdict_has_reached(gate, member, sync_seq)) {
      buffer_append(&absent, &member, sizeof member);
    }
  }
  gate->passed_seq = sync_seq;
  send_to_all(gate, MESSAGE(gate_passed, .key = gate->key, .sync_seq = sync_seq,
                            .absent = field_of_buffer(&absent)));
  buffer_free(&absent);
}

static void decline_timeout(struct judged_gate *gate, struct judged_wait *wait, uint64_t delay) {
  wait->wait.is_overdue = false;
  for (int i = 0; i < gate->node_count; i++) {
    if (gate->nodes[i].is_overdue) {
      send_to(&gate->nodes[i],
              MESSAGE(timeout_declined, .key = gate->key, .delay_ns = (long long)delay));
    }
    gate->nodes[i].is_overdue = false;
  }
}

static void judge_wait(struct judged_gate *gate, struct judged_wait *wait) {
  struct verdict verdict = verdict_on(gate, wait, clock_now());
  wait->is_open = verdict.action == VERDICT_WAIT;
  if (verdict.action == VERDICT_FAIL && verdict.failure->kind == FAILURE_TIMEOUT) {
    fail_late_nodes_first(gate, verdict.failure, wait->wait.sync_seq);
  } else if (verdict.action == VERDICT_FAIL) {
    fail_gate(gate, verdict.failure);
    free(verdict.failure);
  } else if (verdict.action == VERDICT_PASS) {
    let_pass(gate, wait->wait.sync_seq);
  } else if (wait->wait.is_overdue && (wait->is_asked || !wait->is_open)) {
    decline_timeout(gate, wait, verdict.decline_for);
  }
  if (verdict.looks_again) {
    schedule_query(gate, false);
  }
}

// Nothing is known of a lost node's members but that they have ended.
static void fill_in_lost_nodes(struct judged_gate *gate) {
  for (int member = 0; member < gate->size; member++) {
    struct judged_node *node = &gate->nodes[gate->node_of_member[member]];
    const struct rank_slot *rank = &control.shared->ranks[control_find_slot(gate->ranks[member])];
    if (is_lost(node)) {
      node->is_known = true;
      gate->states[member].state = (uint8_t)atomic_load(&rank->state);
    }
  }
}

static void end_query(struct judged_gate *gate) {
  uv_timer_stop(&gate->timer);
  gate->owed_answers = 0;
  for (int i = 0; i < gate->node_count; i++) {
    gate->nodes[i].owes_answer = false;
  }
  if (gate->verdict) {
    fail_gate(gate, gate->verdict);
    free(gate->verdict);
    gate->verdict = NULL;
  } else {
    gate->answered_query_at = gate->asked_at;
    fill_in_lost_nodes(gate);
    for (size_t position = 0; position < count_waits(gate) && !gate->verdict; position++) {
      if (is_open(gate, wait_at(gate, position)) && wait_at(gate, position)->is_asked) {
        judge_wait(gate, wait_at(gate, position));
      }
    }
  }
  if (gate->next_query_at && !gate->verdict) {
    start_timer(gate);
  }
}

static struct judged_node *find_node(const struct judged_gate *gate, int node) {
  for (int i = 0; gate && i < gate->node_count; i++) {
    if (gate->nodes[i].node == node) {
      return &gate->nodes[i];
    }
  }
  return NULL;
}

static void count_answer(struct judged_gate *gate, struct judged_node *node) {
  node->owes_answer = false;
  if (--gate->owed_answers == 0) {
    end_query(gate);
  }
}

static void take_state(struct judged_gate *gate, struct judged_node *node,
                       const struct message_gate_state *answer) {
  size_t count = node->members.length / (2 * sizeof(int));
  if (!node->owes_answer || answer->query_id != gate->query_id ||
      answer->members.length != count * sizeof *gate->states) {
    return;
  }
  for (size_t i = 0; i < count; i++) {
    memcpy(&gate->states[((const int *)node->members.data)[2 * i]],
           answer->members.data + i * sizeof *gate->states, sizeof *gate->states);
  }
  node->is_known = true;
  node->answered_query_at = gate->asked_at;
  node->exchanged_seq = (uint32_t)answer->exchanged_seq;
  (void)rank_list_read(answer->origins, &gate->origins);
  if (gate->cut_link.length == 0) {
    (void)rank_list_read(answer->cut_link, &gate->cut_link);
    gate->cut_link.length = gate->cut_link.length == 2 * sizeof(int) ? gate->cut_link.length : 0;
  }
  count_answer(gate, node);
}

// Returns the open wait for the same synchronisation, which it adds if there is none.
static struct judged_wait *open_wait(struct judged_gate *gate, struct gate_wait reported) {
  drop_closed_waits(gate);
  size_t count = count_waits(gate);
  size_t position = 0;
  while (position < count &&
         !gate_seq_reaches(wait_at(gate, position)->wait.sync_seq, reported.sync_seq)) {
    position++;
  }
  if (position == count || wait_at(gate, position)->wait.sync_seq != reported.sync_seq) {
    struct judged_wait added = {reported, .is_open = true};
    buffer_append(&gate->waits, &added, sizeof added);
    memmove(wait_at(gate, position + 1), wait_at(gate, position),
            (count - position) * sizeof added);
    *wait_at(gate, position) = added;
  }
  return wait_at(gate, position);
}

// Of several timeouts that have run out, one that no guard can pause counts.
static void take_wait(struct judged_gate *gate, struct judged_node *node, struct field bytes) {
  struct gate_wait reported = {0};
  memcpy(&reported, bytes.data, size_min(bytes.length, sizeof reported));
  if (reported.skips_ended && gate_seq_reaches(gate->passed_seq, reported.sync_seq)) {
    return;
  }
  struct judged_wait *wait = open_wait(gate, reported);
  if (reported.is_overdue && (!wait->wait.is_overdue || wait->wait.pauses)) {
    wait->wait = reported;
    wait->is_asked = false;
  }
  if (reported.is_overdue) {
    wait->overdue_since = wait->overdue_since ? wait->overdue_since : clock_now();
    node->is_overdue = true;
  }
  schedule_query(gate, reported.is_urgent || reported.is_overdue);
}

static void take_failure(struct judged_gate *gate, struct judged_node *node, struct field bytes) {
  struct failure *failure = failure_read(bytes, gate->size, control.shared->world_size);
  if (failure && (!gate->failed_at || failure->sequence < gate->failed_at) &&
      (!gate->verdict || failure->sequence < gate->verdict->sequence)) {
    fail_gate(gate, failure);
  }
  free(failure);
}

static void take_leave(struct judged_gate *gate, struct judged_node *node, bool has_node_left) {
  gate->left_count += has_node_left && !node->has_left;
  node->has_left |= has_node_left;
  if (gate->left_count == gate->node_count) {
    close_gate(gate);
  } else {
    schedule_query(gate, true);
  }
}

// The key is the first field of each message, and the members are the second where it has them.
void judge_receive(int node, const union message *message) {
  struct judged_gate *gate =
      message->type == MESSAGE_GATE_STATE
          ? find_gate(message->gate_state.key)
          : open_gate(message->gate_left.key, message->gate_left.member_runs);
  struct judged_node *entry = find_node(gate, node);
  if (!entry) {
    return;
  }
  if (message->type == MESSAGE_GATE_STATE) {
    take_state(gate, entry, &message->gate_state);
  } else if (message->type == MESSAGE_GATE_WAITS) {
    take_wait(gate, entry, message->gate_waits.wait);
  } else if (message->type == MESSAGE_GATE_FAILED) {
    take_failure(gate, entry, message->gate_failed.failure);
  } else {
    take_leave(gate, entry, message->gate_left.has_node_left);
  }
}

void judge_note_end(void) {
  struct judged_gate *gate;
  LIST_FOREACH (gate, &gates, all) {
    schedule_query(gate, true);
    for (int i = 0; i < gate->node_count && gate->owed_answers > 0; i++) {
      if (gate->nodes[i].owes_answer && is_lost(&gate->nodes[i])) {
        count_answer(gate, &gate->nodes[i]);
      }
    }
  }
}

// While a query is under way, each state is at least as new as the latest query that has ended.
// That does not hold for a node that was silent then, so no member of such a node is listed.
uint64_t judge_list_absent(uint64_t key, uint32_t sync_seq, struct buffer *absent) {
  const struct judged_gate *gate = find_gate((int64_t)key);
  if (!gate || !gate->answered_query_at || gate->failed_at) {
    return 0;
  }
  for (int member = 0; member < gate->size; member++) {
    const struct judged_node *node = &gate->nodes[gate->node_of_member[member]];
    const struct member_state *state = &gate->states[member];
    if (node->answered_query_at >= gate->answered_query_at &&
        !verdict_has_reached(gate, member, sync_seq)) {
      struct absent_member entry = {gate->ranks[member],
                                    !state->has_skipped &&
                                        !gate_seq_reaches(node->exchanged_seq, state->sync_seq)};
      buffer_append(absent, &entry, sizeof entry);
    }
  }
  return gate->answered_query_at;
}

void judge_refresh(uint64_t key) {
  struct judged_gate *gate = find_gate((int64_t)key);
  if (gate) {
    schedule_query(gate, false);
  }
}
