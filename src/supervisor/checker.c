// The checker's rounds of polls, and its copy of each stream's progress and each rank's wait.
#include "supervisor/checker.h"

#include <search.h>
#include <stdlib.h>

#include "base/clock.h"
#include "control/rank_runs.h"
#include "supervisor/checker_state.h"
#include "supervisor/job.h"

// Polls come at uneven times, so that their samples do not follow the rhythm of a training loop.
#define LEAST_POLL_INTERVAL_MS 75
#define POLL_INTERVAL_SPREAD_MS 50
// A poll costs the hub time for each node, so a job of many nodes is polled less often.
#define NODES_PER_EXTRA_MS 10

struct checker checker;

static void *streams;
static uv_timer_t poll_timer, inbox_timer;
static bool *owes_poll; // by node; the last entry is the hub's own
static bool has_concluded;
static uint64_t last_activity;

// The hub's own reader gets its queries from the loop, as the others do.
struct queued_query {
  struct shared_frame *frame;
  STAILQ_ENTRY(queued_query) next;
};
static STAILQ_HEAD(, queued_query) inbox = STAILQ_HEAD_INITIALIZER(inbox);

bool checker_is_on(void) { return checker.ranks != NULL; }

bool checker_has_concluded(void) { return has_concluded; }

void checker_send(const union message *message) {
  if (peers.is_spoke) {
    peer_broadcast(message);
  } else {
    checker_receive(NULL, message);
  }
}

static void answer_own_queries(uv_timer_t *timer) {
  for (struct queued_query *query; (query = STAILQ_FIRST(&inbox));) {
    STAILQ_REMOVE_HEAD(&inbox, next);
    union message message = shared_frame_message(query->frame);
    log_reader_answer(&message);
    shared_frame_release(query->frame);
    free(query);
  }
}

static void ask_own_reader(const union message *message) {
  struct queued_query *query = memory_zeroed(1, sizeof *query);
  query->frame = shared_frame_new(message);
  STAILQ_INSERT_TAIL(&inbox, query, next);
  uv_timer_start(&inbox_timer, answer_own_queries, 0, 0);
}

void checker_send_to_reader(int node, const union message *message) {
  if (node == peers.layout.own) {
    ask_own_reader(message);
  } else {
    link_send(&peers.all[node].link, message);
  }
}

void checker_ask_members(const struct checked_stream *stream, const union message *query) {
  for (size_t i = 0; i < stream->nodes.length / sizeof(int); i++) {
    checker_send_to_reader(((const int *)stream->nodes.data)[i], query);
  }
}

static bool is_polling(void) { return checker.polls_begun > checker.polls_ended; }

void checker_poll(void) {
  if (is_polling()) {
    return;
  }
  checker.polls_begun++;
  for (int i = 0; i <= peers.count; i++) {
    owes_poll[i] = true;
  }
  peer_broadcast(MESSAGE(poll_logs));
  ask_own_reader(MESSAGE(poll_logs));
}

static void check_for_stall(void) {
  uint64_t since = size_max(last_activity, atomic_load(&control.shared->paused_until));
  uint64_t limit = checker.limits.stall_timeout;
  if (limit && clock_now() >= clock_add(since, limit)) {
    checker_conclude(MESSAGE(
        diagnosis, .failure_kind = field_of_text("stall"), .ranks = field_of_text(NULL),
        .origins = field_of_text(NULL), .group = field_of_text(NULL), .call_number = MESSAGE_NONE,
        .call = field_of_text(NULL), .location = field_of_text(NULL), .follows_exception = false));
  }
}

// A poll is over once every node has answered or is lost.
static void end_poll_if_complete(void) {
  bool is_complete = is_polling() && !owes_poll[peers.count];
  for (int node = 0; node < peers.count; node++) {
    is_complete &= !owes_poll[node] || !peers.all[node].link.open;
  }
  if (!is_complete) {
    return;
  }
  checker.polls_ended++;
  compare_advance(flush_is_awaited());
  if (job.phase == RUNNING) {
    waits_check();
    check_for_stall();
  }
  if (flush_needs_poll()) { // This poll began before a flush, and may have missed the last calls.
    checker_poll();
  }
}

static void on_poll_timer(uv_timer_t *timer) {
  uint64_t spread = digest_add(0, clock_now()) % POLL_INTERVAL_SPREAD_MS;
  uint64_t interval = LEAST_POLL_INTERVAL_MS + spread + (uint64_t)peers.count / NODES_PER_EXTRA_MS;
  uv_timer_start(&poll_timer, on_poll_timer, interval, 0);
  end_poll_if_complete();
  flush_advance();
  if (job.phase <= CHECKING_CALLS || flush_is_awaited()) {
    checker_poll();
  }
}

void checker_start(struct checker_limits limits) {
  checker.limits = limits;
  checker.ranks = memory_zeroed((size_t)control.shared->world_size, sizeof *checker.ranks);
  owes_poll = memory_zeroed((size_t)peers.count + 1, sizeof *owes_poll);
  last_activity = clock_now();
  uv_timer_init(uv_default_loop(), &inbox_timer);
  uv_timer_init(uv_default_loop(), &poll_timer);
  uv_timer_start(&poll_timer, on_poll_timer, LEAST_POLL_INTERVAL_MS, 0);
}

void checker_conclude(const union message *diagnosis) {
  if (!has_concluded) {
    has_concluded = true;
    job_report(diagnosis);
    job_fail();
  }
}

long long checker_call_number(const struct checked_stream *stream, uint64_t number) {
  return stream->flags & (STREAM_IS_CHANNEL | STREAM_IS_SETUP) ? MESSAGE_NONE : (long long)number;
}

bool checker_counts_are_comparable(const struct checked_stream *stream) {
  for (int member = 1; member < stream->size; member++) {
    if (stream->progress[member].refusals != stream->progress[0].refusals) {
      return false;
    }
  }
  return !(stream->flags & STREAM_IS_CHANNEL) ||
         !checker.ranks[stream->ranks[stream->size - 1]].call.receives_from_any;
}

static struct checked_stream *find_stream(int64_t key) {
  struct checked_stream **found = tfind(&key, &streams, key_compare);
  return found ? *found : NULL;
}

static void list_nodes(struct checked_stream *stream) {
  bool *is_listed = memory_zeroed((size_t)control.shared->node_count, sizeof *is_listed);
  for (int member = 0; member < stream->size; member++) {
    int node = checker_slot_of(stream->ranks[member])->node;
    if (!is_listed[node]) {
      is_listed[node] = true;
      buffer_append(&stream->nodes, &node, sizeof node);
    }
  }
  free(is_listed);
}

static void add_stream(const struct message_stream *definition) {
  struct buffer ranks = {0};
  if (find_stream(definition->key) || !rank_runs_expand(definition->member_runs, &ranks) ||
      ranks.length == 0) {
    buffer_free(&ranks);
    return;
  }
  struct checked_stream *stream = memory_zeroed(1, sizeof *stream);
  stream->key = definition->key;
  stream->group = memory_copy_text(definition->group.data);
  stream->flags = (unsigned)definition->flags;
  stream->size = (int)(ranks.length / sizeof(int));
  stream->ranks = (int *)ranks.data;
  stream->progress = memory_zeroed((size_t)stream->size, sizeof *stream->progress);
  list_nodes(stream);
  (void)tsearch(stream, &streams, key_compare);
}

static void take_progress(struct checked_stream *stream, struct field members) {
  struct member_progress progress;
  for (size_t at = 0; at + sizeof progress <= members.length; at += sizeof progress) {
    memcpy(&progress, members.data + at, sizeof progress);
    if (progress.member < (uint32_t)stream->size) {
      stream->progress[progress.member] = progress;
    }
  }
  compare_note_progress(stream);
  flush_note_progress(stream);
}

static void take_current_call(const struct peer *peer, const struct message_current_call *message) {
  int slot = control_find_slot(message->rank);
  if (slot < 0 || peer_of_slot(slot) != peer ||
      message->state.length != sizeof(struct current_call)) {
    return;
  }
  struct checked_rank *rank = &checker.ranks[message->rank];
  memcpy(&rank->call, message->state.data, sizeof rank->call);
  rank->call.made.location[sizeof rank->call.made.location - 1] = '\0';
  rank->stream = find_stream(rank->call.key);
  rank->since = clock_now() - size_min(rank->call.waited, clock_now() - 1);
  rank->needs_ended_rank_since = 0;
}

static void take_end_of_poll(const struct peer *peer, long long idle_ms) {
  uint64_t now = clock_now();
  last_activity =
      size_max(last_activity, now - size_min((uint64_t)idle_ms * CLOCK_MILLISECOND, now));
  owes_poll[peer ? peer->node : peers.count] = false;
  end_poll_if_complete();
}

void checker_receive(const struct peer *peer, const union message *message) {
  if (!checker_is_on()) {
    return;
  }
  struct checked_stream *stream;
  if (message->type == MESSAGE_STREAM) {
    add_stream(&message->stream);
  } else if (message->type == MESSAGE_AWAIT_CHECKS) {
    flush_take_request(&message->await_checks);
  } else if (message->type == MESSAGE_CURRENT_CALL) {
    take_current_call(peer, &message->current_call);
  } else if (message->type == MESSAGE_LOGS_POLLED) {
    take_end_of_poll(peer, message->logs_polled.idle_ms);
  } else if (message->type == MESSAGE_STREAM_PROGRESS &&
             (stream = find_stream(message->stream_progress.key))) {
    take_progress(stream, message->stream_progress.members);
  } else if (message->type == MESSAGE_DIGEST && (stream = find_stream(message->digest.key))) {
    compare_take_digest(stream, &message->digest);
  } else if (message->type == MESSAGE_CALLS && (stream = find_stream(message->calls.key))) {
    compare_take_calls(stream, &message->calls);
  }
  flush_advance();
}

void checker_note_exception(const struct message_exception *exception) {
  if (checker_is_on()) {
    struct checked_rank *rank = &checker.ranks[exception->rank];
    rank->raised_at = exception->exception_type.length > 0 ? clock_now() : 0;
    rank->has_lost_peer = exception->has_lost_peer;
    rank->has_timed_out = exception->is_timeout;
  }
}

bool checker_has_lost_peer(int rank) {
  return checker_is_on() && checker.ranks[rank].has_lost_peer;
}

// A rank that is stopped or has ended keeps its state, and only gains the ranks that it awaited.
static void describe_wait(struct message_rank_status *status, const struct checked_rank *rank) {
  status->group = field_of_text(rank->stream->group);
  status->call_number = checker_call_number(rank->stream, rank->call.number);
  if (waits_is_waiting((int)status->rank) && strcmp(status->state.data, "stopped") != 0) {
    status->state = field_of_text("waiting");
    status->waited_ms = (long long)((clock_now() - rank->since) / CLOCK_MILLISECOND);
  }
}

void checker_complete_status(struct message_rank_status *status, struct buffer *awaited) {
  int rank = (int)status->rank;
  if (checker_is_on() && control_find_slot(rank) >= 0 && checker.ranks[rank].stream) {
    waits_list_awaited(rank, awaited);
    status->awaited = field_of_buffer(awaited);
    status->straggler_percent = straggler_percent(rank);
    if (awaited->length > 0 || checker.ranks[rank].call.wait >= WAIT_BLOCKED) {
      describe_wait(status, &checker.ranks[rank]);
    }
  }
}
