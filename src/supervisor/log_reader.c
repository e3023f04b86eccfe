// Following each rank's call log: which call is its last, and which one it waits for.
#include "supervisor/log_reader.h"

#include "base/clock.h"
#include "supervisor/checker.h"
#include "supervisor/job.h"
#include "supervisor/log_history.h"
#include "supervisor/python_process.h"
#include "supervisor/rank_activity.h"
#include "supervisor/timeline.h"

// A Python rank needs more than this long to fill its ring.
#define READ_INTERVAL_MS 25
// Once a wait has lasted this long, the rank is asked whether its other threads could end it.
#define ASK_THREADS_AFTER (300 * CLOCK_MILLISECOND)
// A writer that an exception has interrupted leaves a gap. After this long it will not be filled.
#define GAP_TIMEOUT (5 * CLOCK_SECOND)
// --trace remembers this many calls of a rank that have not been waited for.
#define OPEN_CALL_LIMIT 1024

// What an id in a record stands for.
struct definition {
  struct history *history;
  char *location;
};

struct reader {
  struct buffer definitions; // by id
  bool is_logged, is_closed, is_broken, has_changed;
  bool receives_from_any, has_several_threads;
  struct call_record current; // its index is 0 before the first call
  enum call_wait wait;
  uint64_t next_thread_query;
  uint64_t gap_since;
  struct buffer open_calls; // for --trace, as struct call_record
};

static struct reader *readers; // by slot
static uv_timer_t timer;

static struct definition *find_definition(const struct reader *reader, uint64_t id) {
  bool exists = id < reader->definitions.length / sizeof(struct definition);
  return exists ? (struct definition *)reader->definitions.data + id : NULL;
}

static struct definition *add_definition(struct reader *reader, long long id) {
  while (!find_definition(reader, (uint64_t)id)) {
    buffer_append(&reader->definitions, &(struct definition){0}, sizeof(struct definition));
  }
  return find_definition(reader, (uint64_t)id);
}

static struct history *history_of(const struct reader *reader, const struct call_record *record) {
  const struct definition *definition = find_definition(reader, record->stream);
  return definition ? definition->history : NULL;
}

static const char *location_of(const struct reader *reader, const struct call_record *record) {
  const struct definition *definition = find_definition(reader, record->location);
  return definition ? definition->location : NULL;
}

static bool is_defined(const struct reader *reader, const struct call_record *record) {
  return history_of(reader, record) && location_of(reader, record);
}

static bool is_same_call(const struct call_record *a, const struct call_record *b) {
  return a->stream == b->stream && a->number == b->number;
}

static void trace_call(const struct rank *rank, const struct call_record *call, uint64_t ended,
                       bool is_async, const char *failure) {
  const struct reader *reader = &readers[rank->slot];
  struct trace_event event = {.began = call->time,
                              .ended = ended,
                              .number = call->index,
                              .call = call->call,
                              .receiving = call->flags & LOG_RECEIVES,
                              .async = is_async};
  text_format(event.failure, sizeof event.failure, "%s", failure);
  text_format(event.group, sizeof event.group, "%s", history_group(history_of(reader, call)));
  text_format(event.location, sizeof event.location, "%s", location_of(reader, call));
  timeline_add(&event, rank->rank);
}

// A call is a slice from its start to the end of its wait. One whose end we cannot see has no
// length.
static void trace_record(const struct rank *rank, struct call_record record) {
  struct buffer *open = &readers[rank->slot].open_calls;
  struct call_record *calls = (struct call_record *)open->data;
  size_t count = open->length / sizeof record;
  if (record.event == LOG_CALL) {
    record.index = rank_shared(rank)->last_call.calls; // This is the number that a trace shows.
    if (record.flags & LOG_COMMITS || count == OPEN_CALL_LIMIT) {
      trace_call(rank, &record, record.time, false, "");
    } else {
      buffer_append(open, &record, sizeof record);
    }
    return;
  }
  for (size_t i = 0; i < count && record.event != LOG_WAIT; i++) {
    if (is_same_call(&calls[i], &record)) {
      bool has_failed = record.event == LOG_REFUSED || record.flags & LOG_FAILED;
      bool is_async = count > 1 || calls[i].index != rank_shared(rank)->last_call.calls;
      trace_call(rank, &calls[i], record.time, is_async, has_failed ? "error" : "");
      memmove(&calls[i], &calls[i + 1], (count - i - 1) * sizeof record);
      open->length -= sizeof record;
      return;
    }
  }
}

static void set_current(const struct rank *rank, const struct call_record *record,
                        enum call_wait wait) {
  struct reader *reader = &readers[rank->slot];
  reader->current = *record;
  reader->wait = wait;
  reader->next_thread_query = record->time + ASK_THREADS_AFTER;
  struct last_call *last_call = &rank_shared(rank)->last_call;
  last_call->call = record->call;
  last_call->receiving = record->flags & LOG_RECEIVES;
  last_call->inside = wait == WAIT_BLOCKED || wait == WAIT_FAILED;
  (void)strncpy(last_call->location, location_of(reader, record), sizeof last_call->location - 1);
}

static void take_call(const struct rank *rank, const struct call_record *record) {
  struct reader *reader = &readers[rank->slot];
  history_add_call(history_of(reader, record), record, location_of(reader, record));
  if (call_is_setup(&record->call)) { // Such a call has no number: --inject does not count it.
    activity_note();
  } else {
    rank_shared(rank)->last_call.calls++;
  }
  reader->receives_from_any |= record->call.sender == CALL_ANY_SENDER;
  if (reader->wait >= WAIT_BLOCKED && record->thread != reader->current.thread) {
    reader->wait = WAIT_BLOCKED; // Another thread is making calls while that one waits.
  } else {
    set_current(rank, record, record->flags & LOG_COMMITS ? WAIT_COMMITTED : WAIT_NONE);
  }
}

static void take_record(const struct rank *rank, const struct call_record *record) {
  struct reader *reader = &readers[rank->slot];
  reader->has_changed = true;
  reader->has_several_threads |= reader->current.index && record->thread != reader->current.thread;
  switch (record->event) {
  case LOG_CALL:
    take_call(rank, record);
    break;
  case LOG_REFUSED:
    history_add_refusal(history_of(reader, record));
    set_current(rank, record, WAIT_FAILED);
    break;
  case LOG_WAIT:
    set_current(rank, record, WAIT_BLOCKED);
    break;
  case LOG_COMMIT:
    set_current(rank, record, WAIT_COMMITTED);
    break;
  default:
    if (is_same_call(record, &reader->current)) {
      set_current(rank, record, record->flags & LOG_FAILED ? WAIT_FAILED : WAIT_NONE);
    }
  }
  if (trace_is_on()) {
    trace_record(rank, *record);
  }
}

// A Lua rank tells of its last call, its waits and its trace by other means.
static void take_lua_record(const struct reader *reader, const struct call_record *record) {
  if (record->event == LOG_CALL) {
    history_add_call(history_of(reader, record), record, location_of(reader, record));
  } else {
    history_add_end(history_of(reader, record), record);
  }
}

static void stop_following(struct reader *reader) {
  reader->is_logged = false;
  reader->is_closed = true;
  reader->wait = WAIT_NONE;
  reader->has_changed = true;
}

// The rank goes on writing, and must never wait for us again.
static void abandon_log(const struct rank *rank) {
  stop_following(&readers[rank->slot]);
  readers[rank->slot].is_broken = true;
  python_set_limitation(rank, "its call log has a gap");
  atomic_store(&call_log_of(rank->slot)->read, (uint64_t)1 << 62);
}

static struct call_record *record_at(struct call_log *log, uint64_t index) {
  struct call_record *record = &log->records[index % CALL_LOG_RECORDS];
  return atomic_load(&record->index) == index ? record : NULL;
}

static void check_for_gap(const struct rank *rank, bool has_later_record) {
  struct reader *reader = &readers[rank->slot];
  if (!has_later_record) {
    reader->gap_since = 0;
  } else if (!reader->gap_since) {
    reader->gap_since = clock_now();
  } else if (clock_now() - reader->gap_since > GAP_TIMEOUT) {
    abandon_log(rank);
  }
}

void log_reader_read(const struct rank *rank) {
  struct reader *reader = readers ? &readers[rank->slot] : NULL;
  if (!reader || reader->is_broken || reader->definitions.length == 0) {
    return;
  }
  struct call_log *log = call_log_of(rank->slot);
  uint64_t read = atomic_load(&log->read);
  for (const struct call_record *shared; (shared = record_at(log, read + 1)); read++) {
    struct call_record record = *shared;
    if (job.program.is_lua) {
      if (!is_defined(reader, &record)) {
        break; // Its definitions are waiting on the rank's link.
      }
      take_lua_record(reader, &record);
      continue;
    }
    if (!is_defined(reader, &record)) {
      python_receive_now(rank); // The definitions were sent before the record was written.
    }
    if (!is_defined(reader, &record)) {
      abandon_log(rank);
      return;
    }
    take_record(rank, &record);
    reader->gap_since = 0;
  }
  atomic_store(&log->read, read);
  check_for_gap(rank, !job.program.is_lua && record_at(log, read + 2));
}

void log_reader_finish(const struct rank *rank) {
  if (!readers) {
    return;
  }
  log_reader_read(rank);
  struct buffer *open = &readers[rank->slot].open_calls;
  size_t count = open->length / sizeof(struct call_record);
  for (size_t i = 0; i < count; i++) {
    trace_call(rank, (struct call_record *)open->data + i, clock_now(), count > 1, "unfinished");
  }
  buffer_free(open);
}

static void read_all(uv_timer_t *handle) {
  for (int slot = 0; slot < job.announced; slot++) {
    if (job.ranks[slot].pid && !(trace_is_on() && timeline_is_behind())) {
      log_reader_read(&job.ranks[slot]);
    }
  }
}

bool log_reader_start(void) {
  control.shared->call_logs = control_reserve((size_t)job.size * sizeof(struct call_log));
  if (!control.shared->call_logs) {
    return false;
  }
  readers = memory_zeroed((size_t)job.size + 1, sizeof *readers);
  uv_timer_init(uv_default_loop(), &timer);
  return true;
}

static bool is_id(long long id) { return id >= 0 && id < CALL_LOG_ID_LIMIT; }

void log_reader_take(struct rank *rank, const union message *message) {
  if (!readers) {
    return;
  }
  struct reader *reader = &readers[rank->slot];
  if (message->type == MESSAGE_LOG_OPENED) {
    reader->is_logged = !reader->is_broken;
    reader->is_closed = reader->is_broken;
    reader->has_changed = true;
    uv_timer_start(&timer, read_all, READ_INTERVAL_MS, READ_INTERVAL_MS);
  } else if (message->type == MESSAGE_LOG_CLOSED) {
    stop_following(reader);
  } else if (message->type == MESSAGE_LOG_LOCATION && is_id(message->log_location.id)) {
    add_definition(reader, message->log_location.id)->location =
        memory_copy_text(message->log_location.text.data);
  } else if (message->type == MESSAGE_LOG_STREAM && is_id(message->log_stream.id)) {
    add_definition(reader, message->log_stream.id)->history =
        history_new(rank->rank, &message->log_stream);
  } else if (message->type == MESSAGE_THREADS && !message->threads.others_may_call &&
             reader->wait == WAIT_BLOCKED && !reader->has_several_threads &&
             (uint64_t)message->threads.wait_index == reader->current.index) {
    reader->wait = WAIT_PROVEN;
    reader->has_changed = true;
  }
}

static void ask_about_threads(const struct rank *rank, uint64_t now) {
  struct reader *reader = &readers[rank->slot];
  if (rank->pid && reader->wait == WAIT_BLOCKED && !(reader->current.flags & LOG_MAY_GIVE_UP) &&
      now >= reader->next_thread_query) {
    reader->next_thread_query = now + CLOCK_SECOND;
    python_send_to_logger(rank,
                          MESSAGE(query_threads, .wait_index = (long long)reader->current.index));
  }
}

static void report_current_call(const struct rank *rank, uint64_t now) {
  const struct reader *reader = &readers[rank->slot];
  const struct call_record *record = &reader->current;
  struct current_call state;
  memset(&state, 0, sizeof state); // The padding travels too.
  state.is_logged = reader->is_logged;
  state.is_closed = reader->is_closed;
  state.receives_from_any = reader->receives_from_any;
  if (record->index && reader->is_logged) {
    state.key = history_key(history_of(reader, record));
    state.number = record->number;
    state.waited = now > record->time ? now - record->time : 0;
    state.wait = reader->wait;
    state.made = (struct member_call){rank->rank, record->flags, record->call};
    text_format(state.made.location, sizeof state.made.location, "%s", location_of(reader, record));
  }
  checker_send(MESSAGE(current_call, .rank = rank->rank, .state = field_of(&state, sizeof state)));
}

static void answer_poll(void) {
  for (int slot = 0; readers && slot < job.announced; slot++) {
    if (job.program.is_lua && job.ranks[slot].link.open) {
      link_receive_now(&job.ranks[slot].link);
    }
    log_reader_read(&job.ranks[slot]);
  }
  history_report_changes();
  uint64_t now = clock_now();
  for (int slot = 0; readers && slot < job.announced; slot++) {
    ask_about_threads(&job.ranks[slot], now);
    if (readers[slot].has_changed) {
      readers[slot].has_changed = false;
      report_current_call(&job.ranks[slot], now);
    }
  }
  checker_send(
      MESSAGE(logs_polled, .idle_ms = (long long)(activity_idle_for() / CLOCK_MILLISECOND)));
}

static void pass_on_answer(const struct message_checks_done *answer) {
  int slot = control_find_slot(answer->rank);
  if (slot >= 0 && control_is_local(slot)) {
    _Atomic uint64_t *checked = &control.shared->ranks[slot].checked_request;
    uint64_t request = answer->calls_differ ? CONTROL_CALLS_DIFFER : (uint64_t)answer->request_id;
    atomic_store(checked, size_max(atomic_load(checked), request));
    control_wake(slot / 32, UINT32_C(1) << slot % 32);
  }
}

void log_reader_answer(const union message *message) {
  if (message->type == MESSAGE_POLL_LOGS) {
    answer_poll();
  } else if (message->type == MESSAGE_QUERY_DIGEST) {
    history_answer_digest(&message->query_digest);
  } else if (message->type == MESSAGE_QUERY_CALLS) {
    history_answer_calls(&message->query_calls);
  } else if (message->type == MESSAGE_CHECKS_DONE) {
    pass_on_answer(&message->checks_done);
  }
}
