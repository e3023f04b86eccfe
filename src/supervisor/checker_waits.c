// What follows from who waits for whom: deadlocks, calls that need a rank that has ended, and
// timeouts.
//
// A rank awaits each member that has not made the call that the rank waits for. It needs such a
// member if the call cannot finish without it. Only needs are used in a proof.
#include <stdlib.h>

#include "base/clock.h"
#include "base/graph.h"
#include "supervisor/checker_state.h"
#include "supervisor/job.h"

// Gloo raises an error by itself when a peer has ended, which the program may handle. So we leave
// it this long to do that.
#define PEER_EXITED_AFTER CLOCK_SECOND
// Listing whom a rank awaits takes a pass over its group. Shorter waits prove nothing yet.
#define SLOW_WAIT (200 * CLOCK_MILLISECOND)
// The waits of one cycle are proven in different polls, so a part of it may be found first. The
// other blocked ranks get this long to join it.
#define WHOLE_CYCLE_TIMEOUT (600 * CLOCK_MILLISECOND)

static struct buffer *needs; // by world rank, for the search for cycles

static int member_of(const struct checked_stream *stream, int rank) {
  for (int member = 0; member < stream->size; member++) {
    if (stream->ranks[member] == rank) {
      return member;
    }
  }
  return 0;
}

static bool lacks_call(const struct checked_rank *waiter, int member) {
  const struct current_call *other = &checker.ranks[waiter->stream->ranks[member]].call;
  bool is_known = waiter->stream->flags & STREAM_IS_SETUP ? !other->is_closed : other->is_logged;
  return is_known && waiter->stream->progress[member].count < waiter->call.number;
}

// Whether the waiter's call cannot finish before that member has made it.
static bool needs_member(const struct checked_rank *waiter, int member, int root) {
  const struct checked_stream *stream = waiter->stream;
  const struct member_call *made = &waiter->call.made;
  bool is_gloo = stream->flags & STREAM_IS_GLOO;
  bool is_root = made->rank == made->call.root;
  int distance = (member - root + stream->size) % stream->size;
  switch (made->call.name) {
  case CALL_SEND: // Gloo sends nothing before the receiver is ready.
    return made->flags & LOG_RECEIVES || is_gloo;
  case CALL_BROADCAST: // Gloo's root sends to the members at a distance that is a power of two.
    return is_root ? is_gloo && (distance & (distance - 1)) == 0 : member == root;
  case CALL_SCATTER:
    return is_root ? is_gloo : member == root;
  case CALL_REDUCE:
  case CALL_GATHER:
    return is_root || (is_gloo && member == root);
  case CALL_INIT_PROCESS_GROUP: // The root runs the store, and waits for all others to join it.
    return is_root || member == root;
  case CALL_ALL_TO_ALL:
    return !made->call.uneven || is_gloo;
  default:
    return true;
  }
}

static void list_needed(int rank, struct buffer *needed) {
  const struct checked_rank *waiter = &checker.ranks[rank];
  if (waiter->call.made.flags & LOG_MAY_GIVE_UP || !checker_counts_are_comparable(waiter->stream)) {
    return;
  }
  int root = member_of(waiter->stream, waiter->call.made.call.root);
  for (int member = 0; member < waiter->stream->size; member++) {
    if (lacks_call(waiter, member) && needs_member(waiter, member, root)) {
      buffer_append(needed, &waiter->stream->ranks[member], sizeof(int));
    }
  }
}

// A member that is stopped holds the others up even if it has made the call.
static bool is_awaited(int rank, int member) {
  const struct checked_rank *waiter = &checker.ranks[rank];
  int other = waiter->stream->ranks[member];
  if (other == rank) {
    return false;
  }
  return lacks_call(waiter, member) || atomic_load(&checker_slot_of(other)->stopped_since);
}

static bool receives_from_any(int rank) {
  return checker.ranks[rank].call.made.call.sender == CALL_ANY_SENDER;
}

void waits_list_awaited(int rank, struct buffer *awaited) {
  const struct checked_rank *waiter = &checker.ranks[rank];
  if (!waiter->stream || waiter->call.wait == WAIT_NONE || receives_from_any(rank)) {
    return;
  }
  for (int member = 0; member < waiter->stream->size; member++) {
    if (is_awaited(rank, member)) {
      buffer_append(awaited, &waiter->stream->ranks[member], sizeof(int));
    }
  }
}

static bool may_be_waiting(int rank) {
  const struct checked_rank *waiter = &checker.ranks[rank];
  return waiter->stream && waiter->call.wait >= WAIT_COMMITTED && !checker_has_ended(rank) &&
         !waiter->raised_at;
}

bool waits_is_waiting(int rank) {
  if (!may_be_waiting(rank)) {
    return false;
  }
  const struct checked_rank *waiter = &checker.ranks[rank];
  bool is_waiting = waiter->call.wait >= WAIT_BLOCKED;
  for (int member = 0; !is_waiting && member < waiter->stream->size; member++) {
    is_waiting = lacks_call(waiter, member);
  }
  return is_waiting;
}

// Time in which the job was suspended does not count.
static uint64_t wait_began(int rank) {
  return size_max(checker.ranks[rank].since, atomic_load(&control.shared->paused_until));
}

static bool has_waited(int rank, uint64_t span) {
  return may_be_waiting(rank) && clock_now() >= clock_add(wait_began(rank), span);
}

uint64_t checker_waiting_since(void) {
  uint64_t since = 0;
  for (int rank = 0; checker_is_on() && rank < control.shared->world_size; rank++) {
    if ((!since || wait_began(rank) < since) && has_waited(rank, SLOW_WAIT) &&
        waits_is_waiting(rank)) {
      since = wait_began(rank);
    }
  }
  return since;
}

static void conclude(const char *kind, int waiter_rank, struct field ranks, struct field origins) {
  const struct checked_rank *waiter = &checker.ranks[waiter_rank];
  const struct member_call *made = &waiter->call.made;
  struct call_text call = call_describe(&made->call, made->flags & LOG_RECEIVES);
  checker_conclude(MESSAGE(diagnosis, .failure_kind = field_of_text(kind), .ranks = ranks,
                           .origins = origins, .group = field_of_text(waiter->stream->group),
                           .call_number = checker_call_number(waiter->stream, waiter->call.number),
                           .call = field_of_text(call.text),
                           .location = field_of_text(made->location), .follows_exception = false));
}

static const int *needs_of(int rank, size_t *count) {
  *count = needs[rank].length / sizeof(int);
  return (const int *)needs[rank].data;
}

static bool has_unproven_wait(void) {
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    if (checker.ranks[rank].call.wait == WAIT_BLOCKED && may_be_waiting(rank)) {
      return true;
    }
  }
  return false;
}

static void report_cycle(const int *ranks, size_t count) {
  static uint64_t found_at;
  found_at = found_at ? found_at : clock_now();
  if (has_unproven_wait() && clock_now() - found_at < WHOLE_CYCLE_TIMEOUT) {
    return;
  }
  conclude("deadlock", ranks[0], field_of(ranks, count * sizeof *ranks), field_of_text(NULL));
}

// Logs only grow, and a rank in a proven wait adds nothing to its own. So a cycle of such ranks can
// never dissolve, even though the nodes were polled at slightly different times.
static void check_for_deadlock(void) {
  int size = control.shared->world_size;
  int proven = 0;
  needs = memory_zeroed((size_t)size, sizeof *needs);
  for (int rank = 0; rank < size; rank++) {
    if (checker.ranks[rank].call.wait == WAIT_PROVEN && has_waited(rank, 0)) {
      list_needed(rank, &needs[rank]);
      proven++;
    }
  }
  if (proven > 1) {
    graph_find_cycles(size, needs_of, report_cycle);
  }
  for (int rank = 0; rank < size; rank++) {
    buffer_free(&needs[rank]);
  }
  free(needs);
}

static void check_for_ended_peer(int rank) {
  struct checked_rank *waiter = &checker.ranks[rank];
  struct buffer needed = {0};
  struct buffer ended = {0};
  list_needed(rank, &needed);
  for (size_t i = 0; i < needed.length / sizeof(int); i++) {
    const int *other = (const int *)needed.data + i;
    if (atomic_load(&checker_slot_of(*other)->state) == RANK_EXITED) {
      buffer_append(&ended, other, sizeof *other);
    }
  }
  if (ended.length == 0) {
    waiter->needs_ended_rank_since = 0;
  } else if (!waiter->needs_ended_rank_since) {
    waiter->needs_ended_rank_since = clock_now();
  } else if (clock_now() - waiter->needs_ended_rank_since >= PEER_EXITED_AFTER) {
    conclude("peer_exited", rank, field_of_buffer(&ended), field_of_text(NULL));
  }
  buffer_free(&needed);
  buffer_free(&ended);
}

// Appends the ranks at the ends of the chains of waits that start at this rank.
static void list_origins(int rank, struct buffer *origins) {
  bool *is_seen = memory_zeroed((size_t)control.shared->world_size, sizeof *is_seen);
  struct buffer reached = {0};
  is_seen[rank] = true;
  waits_list_awaited(rank, &reached);
  while (reached.length > 0) {
    reached.length -= sizeof(int);
    int other = ((const int *)reached.data)[reached.length / sizeof(int)];
    size_t before = reached.length;
    if (is_seen[other]) {
      continue;
    }
    is_seen[other] = true;
    if (may_be_waiting(other) && !atomic_load(&checker_slot_of(other)->stopped_since)) {
      waits_list_awaited(other, &reached);
    }
    if (reached.length == before) {
      buffer_append(origins, &other, sizeof other);
    }
  }
  buffer_free(&reached);
  free(is_seen);
}

static bool has_outlived_grace(int rank) {
  const struct checked_rank *each = &checker.ranks[rank];
  return each->raised_at && !each->has_lost_peer && !each->has_timed_out &&
         !checker_has_ended(rank) &&
         clock_now() - each->raised_at >= job.grace_ms * CLOCK_MILLISECOND;
}

// Any rank that is not waiting itself could have ended a receive from any rank.
static void list_possible_senders(struct buffer *senders) {
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    if (!waits_is_waiting(rank)) {
      buffer_append(senders, &rank, sizeof rank);
    }
  }
}

static void check_late_ranks(int rank, bool is_overdue) {
  struct buffer awaited = {0};
  struct buffer origins = {0};
  waits_list_awaited(rank, &awaited);
  for (size_t i = 0; i < awaited.length / sizeof(int); i++) {
    const int *other = (const int *)awaited.data + i;
    if (has_outlived_grace(*other)) {
      conclude("error", rank, field_of(other, sizeof *other), field_of_text(NULL));
    }
  }
  if (is_overdue && awaited.length > 0) {
    list_origins(rank, &origins);
    conclude("timeout", rank, field_of_buffer(&awaited), field_of_buffer(&origins));
  } else if (is_overdue && receives_from_any(rank) && waits_is_waiting(rank)) {
    list_possible_senders(&awaited);
    conclude("timeout", rank, field_of_buffer(&awaited), field_of_text(NULL));
  }
  buffer_free(&awaited);
  buffer_free(&origins);
}

// A rank holds the job up if every other rank that runs waits, and it is the only one that they
// await.
static void sample_straggler(void) {
  int late = -1;
  int waiter = -1;
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    if (waits_is_waiting(rank)) {
      waiter = rank;
    } else if (!checker_has_ended(rank) && late >= 0) {
      straggler_sample(-1, 0);
      return;
    } else if (!checker_has_ended(rank)) {
      late = rank;
    }
  }
  struct buffer origins = {0};
  if (late >= 0 && waiter >= 0) {
    list_origins(waiter, &origins);
  }
  if (origins.length == sizeof(int) && *(const int *)origins.data == late) {
    const struct current_call *call = &checker.ranks[waiter].call;
    straggler_sample(late, digest_add((uint64_t)call->key, call->number));
  } else {
    straggler_sample(-1, 0);
  }
  buffer_free(&origins);
}

// The members of a group that wait in one call all await the same ranks. Checking one of them for
// late ranks is enough, which keeps a poll's work near the size of the world.
static bool waits_like(int rank, int other) {
  return other >= 0 && checker.ranks[rank].stream == checker.ranks[other].stream &&
         checker.ranks[rank].call.number == checker.ranks[other].call.number;
}

void waits_check(void) {
  uint64_t timeout = checker.limits.timeout;
  bool any_has_ended = false;
  bool any_has_raised = false;
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    any_has_ended |= checker_has_ended(rank);
    any_has_raised |= checker.ranks[rank].raised_at != 0;
  }
  check_for_deadlock();
  for (int rank = 0, checked = -1; rank < control.shared->world_size; rank++) {
    bool is_overdue = timeout && has_waited(rank, timeout);
    if (checker_has_concluded() || (!is_overdue && !has_waited(rank, SLOW_WAIT))) {
      continue;
    }
    if (any_has_ended) {
      check_for_ended_peer(rank);
    }
    if (is_overdue || (any_has_raised && !waits_like(rank, checked))) {
      check_late_ranks(rank, is_overdue);
      checked = rank;
    }
  }
  sample_straggler();
}
