// Those who wait until the calls so far have been compared: the job as it ends, and Lua ranks with
// checks behind. Each needs a poll that begins after its request, and then all the comparisons that
// follow from that poll.
#include <stdlib.h>

#include "base/clock.h"
#include "control/member_status.h"
#include "supervisor/checker_state.h"

struct waiter {
  struct message_await_checks request;
  uint64_t poll; // the one that must have ended
  uint64_t since;
  bool has_timed_out;
  LIST_ENTRY(waiter) all;
};

static LIST_HEAD(, waiter) waiters;
static LIST_HEAD(, checked_stream) incomplete;
static uint64_t needed_poll;

static struct {
  void (*done)(void); // NULL unless the job is waiting
  uint64_t poll;
  bool is_complete;
} job_end;

static uint64_t request_poll(void) {
  needed_poll = checker.polls_begun + 1;
  checker_poll();
  return needed_poll;
}

bool flush_is_awaited(void) { return job_end.done || !LIST_EMPTY(&waiters); }

bool flush_needs_poll(void) { return needed_poll > checker.polls_begun; }

void checker_flush(void (*done)(void), bool is_complete) {
  if (!checker_is_on()) {
    done();
    return;
  }
  job_end.done = done;
  job_end.is_complete = is_complete;
  job_end.poll = request_poll();
}

void flush_take_request(const struct message_await_checks *request) {
  struct waiter *waiter = memory_zeroed(1, sizeof *waiter);
  *waiter = (struct waiter){*request, request_poll(), clock_now()};
  LIST_INSERT_HEAD(&waiters, waiter, all);
}

// Once a call has failed, the members may leave the group at different calls.
void flush_note_progress(struct checked_stream *stream) {
  uint64_t least_count = UINT64_MAX;
  uint64_t most_finished = 0;
  bool has_failed = false;
  for (int member = 0; member < stream->size; member++) {
    least_count = size_min(least_count, stream->progress[member].count);
    most_finished = size_max(most_finished, stream->progress[member].finished);
    has_failed |= stream->progress[member].failed != 0;
  }
  bool is_incomplete = most_finished > least_count && !has_failed;
  if (is_incomplete && !stream->is_incomplete) {
    LIST_INSERT_HEAD(&incomplete, stream, incomplete);
  } else if (!is_incomplete && stream->is_incomplete) {
    LIST_REMOVE(stream, incomplete);
  }
  stream->is_incomplete = is_incomplete;
}

// Returns a stream in which the rank is past a blocking call that a running member has not made, or
// NULL. A guard of such a member raises `paused_until`.
static struct checked_stream *find_stream_behind(long long rank, uint64_t *paused_until) {
  struct checked_stream *stream;
  LIST_FOREACH (stream, &incomplete, incomplete) {
    uint64_t returned = 0;
    for (int member = 0; member < stream->size; member++) {
      returned = stream->ranks[member] == rank ? stream->progress[member].returned : returned;
    }
    bool is_behind = false;
    for (int member = 0; member < stream->size; member++) {
      if (stream->progress[member].count < returned && !checker_has_ended(stream->ranks[member])) {
        is_behind = true;
        *paused_until = size_max(
            *paused_until, member_status_paused_until(checker_slot_of(stream->ranks[member])));
      }
    }
    if (is_behind) {
      return stream;
    }
  }
  return NULL;
}

// A member that does not come in time ends the job, since the rank has no call left to fail.
static bool is_over(struct waiter *waiter) {
  if (compare_has_found_mismatch()) {
    return true;
  }
  if (checker.polls_ended < waiter->poll || !compare_is_idle() || waiter->has_timed_out) {
    return false;
  }
  const struct message_await_checks *request = &waiter->request;
  uint64_t since = size_max(waiter->since, atomic_load(&control.shared->paused_until));
  struct checked_stream *stream =
      request->awaits_members ? find_stream_behind(request->rank, &since) : NULL;
  if (stream && request->timeout_ns != MESSAGE_NONE &&
      clock_now() >= clock_add(since, (uint64_t)request->timeout_ns)) {
    waiter->has_timed_out = true;
    compare_report_missing_call(stream, "timeout");
  }
  return !stream;
}

static void answer_ranks(void) {
  for (struct waiter *waiter = LIST_FIRST(&waiters), *next; waiter; waiter = next) {
    next = LIST_NEXT(waiter, all);
    const struct message_await_checks *request = &waiter->request;
    if (is_over(waiter) || checker_has_ended((int)request->rank)) {
      checker_send_to_reader(checker_slot_of((int)request->rank)->node,
                             MESSAGE(checks_done, .rank = request->rank,
                                     .request_id = request->request_id,
                                     .calls_differ = compare_has_found_mismatch()));
      LIST_REMOVE(waiter, all);
      free(waiter);
    }
  }
}

void flush_advance(void) {
  answer_ranks();
  if (!job_end.done || checker.polls_ended < job_end.poll ||
      !(compare_is_idle() || checker_has_concluded())) {
    return;
  }
  if (job_end.is_complete && !LIST_EMPTY(&incomplete) && !checker_has_concluded()) {
    job_end.is_complete = false;
    compare_report_missing_call(LIST_FIRST(&incomplete), "peer_exited");
    return;
  }
  void (*done)(void) = job_end.done;
  job_end.done = NULL;
  done();
}
