// What the files of the checker share.
#pragma once

#include "supervisor/checker.h"
#include "supervisor/log_reader.h"

enum comparison_step { COMPARE_IDLE, COMPARE_DIGESTS, COMPARE_FOUND, COMPARE_CALLS };

// The search for the first call on which the members of a stream differ.
struct comparison {
  enum comparison_step step;
  uint64_t verified;    // every member has made the same first `verified` calls
  uint64_t agreed;      // so have all members that have made `agreed` calls
  uint64_t differs_at;  // a number at which the digests differ, or 0
  uint64_t asked;       // the number in the open query
  int awaited_answers;  // of the nodes
  uint64_t asked_after; // how many polls had begun by then
  long long digest;     // the first answer
  bool answers_differ;
  const char
      *missing_kind; // of the failure, if some members have not made the call at `differs_at`
  uint64_t found_at;
  struct buffer calls; // of struct member_call
};

struct checked_stream {
  int64_t key; // Must be the first member: key_compare reads it.
  char *group;
  unsigned flags;
  int size;
  int *ranks;                       // of the members
  struct member_progress *progress; // of the members
  struct buffer nodes;              // as ints, those that have members
  struct comparison comparison;
  bool is_pending; // it is in the list of streams that may need comparing
  LIST_ENTRY(checked_stream) pending;
  bool is_incomplete; // an unchecked call has succeeded that some member has not made yet
  LIST_ENTRY(checked_stream) incomplete;
};

struct checked_rank {
  struct current_call call;
  struct checked_stream *stream; // of that call, or NULL
  uint64_t since;                // when its wait began
  uint64_t raised_at;            // when an exception began to end the rank, or 0
  bool has_lost_peer, has_timed_out;
  uint64_t needs_ended_rank_since;
};

extern struct checker {
  struct checker_limits limits;
  struct checked_rank *ranks; // by world rank
  uint64_t polls_begun, polls_ended;
} checker;

static inline const struct rank_slot *checker_slot_of(int rank) {
  return &control.shared->ranks[control_find_slot(rank)];
}

static inline bool checker_has_ended(int rank) {
  return atomic_load(&checker_slot_of(rank)->state) != RANK_RUNNING;
}

// Begins a poll, unless one is under way.
void checker_poll(void);
void checker_send_to_reader(int node, const union message *message);
// Sends a query to the readers of all nodes that have members of the stream.
void checker_ask_members(const struct checked_stream *stream, const union message *query);
// Tells the owner of the failure, and ends the job. Only the first diagnosis counts.
void checker_conclude(const union message *diagnosis);
bool checker_has_concluded(void);
// The number by which reports name a call of the stream.
long long checker_call_number(const struct checked_stream *stream, uint64_t number);
// A member that has been refused a call which the others have made is out of step in its log alone.
bool checker_counts_are_comparable(const struct checked_stream *stream);

void compare_note_progress(struct checked_stream *stream);
// Goes on with all comparisons, after a poll. With `is_last`, it compares all calls at once.
void compare_advance(bool is_last);
void compare_take_digest(struct checked_stream *stream, const struct message_digest *digest);
void compare_take_calls(struct checked_stream *stream, const struct message_calls *calls);
bool compare_is_idle(void);
bool compare_has_found_mismatch(void);
// Ends the job for the first call of the stream that some of its members have not made.
void compare_report_missing_call(struct checked_stream *stream, const char *failure_kind);

void flush_take_request(const struct message_await_checks *request);
void flush_note_progress(struct checked_stream *stream);
// Whether anybody waits for the comparison, and whether for a poll that has not begun yet.
bool flush_is_awaited(void);
bool flush_needs_poll(void);
// Answers those whose wait is over.
void flush_advance(void);

// Looks at the waits, after a poll.
void waits_check(void);
// Appends the ranks that have not made the call that this rank waits for.
void waits_list_awaited(int rank, struct buffer *awaited);
bool waits_is_waiting(int rank);

// Takes a sample of who holds the job up, after a poll. `late` is -1 unless it is exactly one rank.
void straggler_sample(int late, uint64_t call_id);
// The share of the job's time that the rank costs, if it is a straggler, or else MESSAGE_NONE.
int straggler_percent(int rank);
