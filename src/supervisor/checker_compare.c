// Finding the first call on which the members of a stream differ.
//
// After each poll, the nodes are asked for their members' digests at one number. If the digests are
// equal, so are all calls up to that number. If not, a binary search finds the first call that
// differs, and only that call's records travel.
#include <stdlib.h>

#include "base/clock.h"
#include "supervisor/checker_state.h"
#include "supervisor/job.h"

// A mismatch is a fact once two members have made the call. The others get this long to make it
// too, since the majority decides who is blamed.
#define MAJORITY_TIMEOUT (600 * CLOCK_MILLISECOND)

static LIST_HEAD(, checked_stream) pending;
static bool is_flushing, has_found_mismatch;

void compare_note_progress(struct checked_stream *stream) {
  if (stream->comparison.step == COMPARE_IDLE) {
    stream->comparison.agreed = stream->comparison.verified;
  }
  if (stream->flags & STREAM_IS_COMPARED && !stream->is_pending) {
    stream->is_pending = true;
    LIST_INSERT_HEAD(&pending, stream, pending);
  }
}

static void leave_pending(struct checked_stream *stream) {
  stream->comparison.step = COMPARE_IDLE;
  stream->is_pending = false;
  LIST_REMOVE(stream, pending);
}

bool compare_is_idle(void) { return LIST_EMPTY(&pending); }

bool compare_has_found_mismatch(void) { return has_found_mismatch; }

static int count_members_at(const struct checked_stream *stream, uint64_t number) {
  int count = 0;
  for (int member = 0; member < stream->size; member++) {
    count += stream->progress[member].count >= number;
  }
  return count;
}

static void ask(struct checked_stream *stream, enum comparison_step step,
                const union message *query) {
  stream->comparison.step = step;
  stream->comparison.asked_after = checker.polls_begun;
  stream->comparison.awaited_answers = (int)(stream->nodes.length / sizeof(int));
  checker_ask_members(stream, query);
}

static void ask_for_digests(struct checked_stream *stream, uint64_t number) {
  struct comparison *comparison = &stream->comparison;
  comparison->asked = number;
  comparison->digest = MESSAGE_NONE;
  comparison->answers_differ = false;
  ask(stream, COMPARE_DIGESTS,
      MESSAGE(query_digest, .key = stream->key, .number = (long long)number,
              .verified = (long long)comparison->verified));
}

// The next number to compare at is the lowest count that is still uncompared. So members that are
// ahead of a late one are compared with each other too.
static void compare_next(struct checked_stream *stream) {
  uint64_t next = UINT64_MAX;
  for (int member = 0; member < stream->size; member++) {
    if (stream->progress[member].count > stream->comparison.agreed) {
      next = size_min(next, stream->progress[member].count);
    }
  }
  if (count_members_at(stream, next) >= 2) {
    ask_for_digests(stream, next);
  } else {
    leave_pending(stream);
  }
}

static void ask_for_calls(struct checked_stream *stream) {
  ask(stream, COMPARE_CALLS,
      MESSAGE(query_calls, .key = stream->key, .number = (long long)stream->comparison.differs_at));
}

static bool has_all_calls(const struct checked_stream *stream) {
  for (int member = 0; member < stream->size; member++) {
    if (stream->progress[member].count < stream->comparison.differs_at &&
        !checker_has_ended(stream->ranks[member])) {
      return false;
    }
  }
  return true;
}

void compare_report_missing_call(struct checked_stream *stream, const char *failure_kind) {
  uint64_t least_count = UINT64_MAX;
  for (int member = 0; member < stream->size; member++) {
    least_count = size_min(least_count, stream->progress[member].count);
  }
  compare_note_progress(stream);
  stream->comparison.differs_at = least_count + 1;
  stream->comparison.missing_kind = failure_kind;
  ask_for_calls(stream);
}

static void take_all_digests(struct checked_stream *stream);
static void take_all_calls(struct checked_stream *stream);

// A difference is reported only after another poll, which would show if a library has refused the
// call. A node answers in order, so one that has not answered a query by the end of a later poll is
// lost.
void compare_advance(bool is_last) {
  is_flushing = is_last;
  for (struct checked_stream *stream = LIST_FIRST(&pending), *next; stream; stream = next) {
    next = LIST_NEXT(stream, pending);
    const struct comparison *comparison = &stream->comparison;
    bool lacks_answers = comparison->asked_after < checker.polls_ended;
    if (comparison->step == COMPARE_IDLE) {
      compare_next(stream);
    } else if (comparison->step == COMPARE_DIGESTS && lacks_answers) {
      take_all_digests(stream);
    } else if (comparison->step == COMPARE_CALLS && lacks_answers) {
      take_all_calls(stream);
    } else if (comparison->step == COMPARE_FOUND &&
               (has_all_calls(stream) || clock_now() - comparison->found_at >= MAJORITY_TIMEOUT)) {
      ask_for_calls(stream);
    }
  }
}

static void take_all_digests(struct checked_stream *stream) {
  struct comparison *comparison = &stream->comparison;
  if (comparison->answers_differ) {
    comparison->differs_at = comparison->asked;
  } else {
    comparison->agreed = comparison->asked;
  }
  if (comparison->differs_at > comparison->agreed + 1) {
    ask_for_digests(stream, (comparison->agreed + comparison->differs_at) / 2);
  } else if (comparison->differs_at && is_flushing && has_all_calls(stream)) {
    ask_for_calls(stream);
  } else if (comparison->differs_at) {
    comparison->step = COMPARE_FOUND;
    comparison->found_at = clock_now();
  } else {
    if (count_members_at(stream, comparison->agreed) == stream->size) {
      comparison->verified = comparison->agreed;
    }
    // While the job runs, the rest waits for the next poll, so that traffic follows time.
    comparison->step = COMPARE_IDLE;
    if (is_flushing) {
      compare_next(stream);
    }
  }
}

void compare_take_digest(struct checked_stream *stream, const struct message_digest *digest) {
  struct comparison *comparison = &stream->comparison;
  if (comparison->step != COMPARE_DIGESTS) {
    return;
  }
  comparison->answers_differ |= digest->members_differ;
  if (comparison->digest == MESSAGE_NONE) {
    comparison->digest = digest->digest;
  } else if (digest->digest != MESSAGE_NONE) {
    comparison->answers_differ |= digest->digest != comparison->digest;
  }
  if (--comparison->awaited_answers == 0) {
    take_all_digests(stream);
  }
}

// Some calls that differ in their records still fit together.
static bool fit_together(const struct checked_stream *stream, const struct member_call *first,
                         const struct member_call *second) {
  struct call a = first->call;
  struct call b = second->call;
  if (stream->flags & STREAM_IS_LUA) {
    return call_equals(&a, &b);
  }
  if ((first->flags | second->flags) & LOG_GUESSED_OP) {
    a.op = b.op;
  }
  if (a.uneven != b.uneven) { // One member has named the sizes of the parts, which may be equal.
    a.uneven = b.uneven;
    a.count = b.count;
  }
  if (stream->flags & STREAM_IS_CHANNEL && stream->flags & STREAM_IS_GLOO) {
    // Gloo receives into a tensor that is larger than the message.
    bool is_larger = first->flags & LOG_RECEIVES ? a.count > b.count : b.count > a.count;
    a.count = is_larger ? b.count : a.count;
  }
  return call_equals(&a, &b);
}

static void report_mismatch(const struct checked_stream *stream, struct member_call *calls,
                            size_t count) {
  bool follows_exception = false;
  for (size_t i = 0; i < count; i++) {
    struct call_text text = call_describe(&calls[i].call, calls[i].flags & LOG_RECEIVES);
    follows_exception |= calls[i].flags & LOG_AFTER_EXCEPTION;
    job_report(MESSAGE(diagnosed_call, .rank = calls[i].rank, .call = field_of_text(text.text),
                       .location = field_of_text(calls[i].location)));
  }
  checker_conclude(
      MESSAGE(diagnosis, .failure_kind = field_of_text("mismatch"), .ranks = field_of_text(NULL),
              .origins = field_of_text(NULL), .group = field_of_text(stream->group),
              .call_number = checker_call_number(stream, stream->comparison.differs_at),
              .call = field_of_text(NULL), .location = field_of_text(NULL),
              .follows_exception = follows_exception));
}

static void report_missing_call(const struct checked_stream *stream,
                                const struct member_call *made) {
  uint64_t number = stream->comparison.differs_at;
  struct buffer absent = {0};
  for (int member = 0; member < stream->size; member++) {
    if (stream->progress[member].count < number) {
      buffer_append(&absent, &stream->ranks[member], sizeof(int));
    }
  }
  struct call_text call = call_describe(&made->call, false);
  checker_conclude(MESSAGE(diagnosis,
                           .failure_kind = field_of_text(stream->comparison.missing_kind),
                           .ranks = field_of_buffer(&absent), .origins = field_of_text(NULL),
                           .group = field_of_text(stream->group), .call_number = (long long)number,
                           .call = field_of_text(call.text),
                           .location = field_of_text(made->location), .follows_exception = false));
  buffer_free(&absent);
}

// The digests of this stream will differ from now on, so it is not compared again.
static void take_all_calls(struct checked_stream *stream) {
  struct member_call *calls = (struct member_call *)stream->comparison.calls.data;
  size_t count = stream->comparison.calls.length / sizeof *calls;
  bool is_mismatch = false;
  for (size_t i = 0; i < count; i++) {
    calls[i].location[sizeof calls[i].location - 1] = '\0';
    if (control_find_slot(calls[i].rank) < 0) {
      count = 0;
    } else {
      is_mismatch |= !fit_together(stream, &calls[0], &calls[i]);
    }
  }
  stream->flags &= ~(unsigned)STREAM_IS_COMPARED;
  leave_pending(stream);
  if (is_mismatch && count > 0 && checker_counts_are_comparable(stream)) {
    has_found_mismatch = true;
    if (!checker_has_concluded()) {
      report_mismatch(stream, calls, count);
    }
  } else if (stream->comparison.missing_kind) {
    report_missing_call(stream, count > 0 ? &calls[0] : &(struct member_call){0});
  }
  buffer_free(&stream->comparison.calls);
}

void compare_take_calls(struct checked_stream *stream, const struct message_calls *calls) {
  struct comparison *comparison = &stream->comparison;
  if (comparison->step != COMPARE_CALLS) {
    return;
  }
  size_t bytes = calls->members.length / sizeof(struct member_call) * sizeof(struct member_call);
  buffer_append(&comparison->calls, calls->members.data, bytes);
  if (--comparison->awaited_answers == 0) {
    take_all_calls(stream);
  }
}
