// Those who wait until the calls so far have been compared: the job as it ends, and Lua ranks with
// checks behind. Each needs a poll that begins after its request, and then all the comparisons that
// follow from that poll.
#include <stdlib.h>

#include "supervisor/checker_state.h"

struct waiter {
  struct message_await_checks request;
  uint64_t poll; // the one that must have ended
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
  *waiter = (struct waiter){*request, request_poll()};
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

// Whether the rank has finished a call that a running member has not made.
static bool is_ahead(long long rank) {
  const struct checked_stream *stream;
  LIST_FOREACH (stream, &incomplete, incomplete) {
    uint64_t finished = 0;
    uint64_t least_count = UINT64_MAX;
    for (int member = 0; member < stream->size; member++) {
      if (stream->ranks[member] == rank) {
        finished = stream->progress[member].finished;
      } else if (!checker_has_ended(stream->ranks[member])) {
        least_count = size_min(least_count, stream->progress[member].count);
      }
    }
    if (finished > least_count) {
      return true;
    }
  }
  return false;
}

static bool is_over(const struct waiter *waiter) {
  return compare_has_found_mismatch() ||
         (checker.polls_ended >= waiter->poll && compare_is_idle() &&
          !(waiter->request.awaits_members && is_ahead(waiter->request.rank)));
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
    compare_report_missing_call(LIST_FIRST(&incomplete));
    return;
  }
  void (*done)(void) = job_end.done;
  job_end.done = NULL;
  done();
}
