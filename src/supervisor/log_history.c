// Each call is kept with a digest of all calls up to it. So two members have made the same first N
// calls if their Nth digests are equal, and only digests need to travel.
#include "supervisor/log_history.h"

#include <search.h>
#include <stdlib.h>

#include "supervisor/checker.h"

// If a member never catches up, the others' calls are never verified. Beyond twice this many, the
// older half is dropped and is never compared. Lua ranks lose none, since their gate keeps them
// from running far ahead.
#define KEPT_CALLS ((size_t)1 << 15)

struct past_call {
  uint64_t digest;
  struct call call;
  const char *location;
  unsigned flags;
};

struct stream {
  int64_t key;                     // Must be the first member: key_compare reads it.
  struct shared_frame *definition; // the stream message, until it has been sent
  char *group;
  unsigned flags;
  bool has_changed;
  SLIST_HEAD(, history) members;
  SLIST_ENTRY(stream) next_changed;
};

struct history {
  struct stream *stream;
  int rank;
  struct member_progress progress;
  uint64_t digest;
  struct buffer calls; // the latest ones, as struct past_call
  SLIST_ENTRY(history) next;
};

static void *streams;
static SLIST_HEAD(, stream) changed;

static struct stream *find_stream(int64_t key) {
  struct stream **found = tfind(&key, &streams, key_compare);
  return found ? *found : NULL;
}

static uint64_t digest_bytes(uint64_t digest, struct field bytes) {
  for (size_t at = 0; at < bytes.length; at += sizeof(uint64_t)) {
    uint64_t word = 0;
    memcpy(&word, bytes.data + at, size_min(sizeof word, bytes.length - at));
    digest = digest_add(digest, word);
  }
  return digest_add(digest, bytes.length);
}

static struct stream *open_stream(const struct message_log_stream *definition) {
  int64_t key =
      (int64_t)(digest_bytes(digest_bytes(0, definition->identity), definition->member_runs) >> 1);
  struct stream *stream = find_stream(key);
  if (stream) {
    return stream;
  }
  stream = memory_zeroed(1, sizeof *stream);
  stream->key = key;
  stream->group = memory_copy_text(definition->group.data);
  stream->flags = (unsigned)definition->flags;
  stream->definition =
      shared_frame_new(MESSAGE(stream, .key = key, .group = definition->group,
                               .member_runs = definition->member_runs, .flags = definition->flags));
  (void)tsearch(stream, &streams, key_compare);
  return stream;
}

struct history *history_new(int rank, const struct message_log_stream *definition) {
  struct history *history = memory_zeroed(1, sizeof *history);
  history->stream = open_stream(definition);
  history->rank = rank;
  history->progress.member = (uint32_t)definition->member;
  SLIST_INSERT_HEAD(&history->stream->members, history, next);
  return history;
}

int64_t history_key(const struct history *history) { return history->stream->key; }

const char *history_group(const struct history *history) { return history->stream->group; }

static void note_change(struct stream *stream) {
  if (!stream->has_changed) {
    stream->has_changed = true;
    SLIST_INSERT_HEAD(&changed, stream, next_changed);
  }
}

static size_t count_kept(const struct history *history) {
  return history->calls.length / sizeof(struct past_call);
}

static void keep_only(struct history *history, uint64_t count) {
  if (count < count_kept(history)) {
    buffer_drop_front(&history->calls, (count_kept(history) - count) * sizeof(struct past_call));
  }
}

void history_add_call(struct history *history, const struct call_record *record,
                      const char *location) {
  history->progress.count++;
  note_change(history->stream);
  if (!(history->stream->flags & STREAM_IS_COMPARED)) {
    return;
  }
  if (count_kept(history) == 2 * KEPT_CALLS && !(history->stream->flags & STREAM_IS_LUA)) {
    keep_only(history, KEPT_CALLS);
  }
  history->digest = digest_bytes(history->digest, field_of(&record->call, sizeof record->call));
  struct past_call call = {history->digest, record->call, location, record->flags};
  buffer_append(&history->calls, &call, sizeof call);
}

void history_add_refusal(struct history *history) {
  history->progress.refusals++;
  note_change(history->stream);
}

void history_add_end(struct history *history, const struct call_record *record) {
  if (record->flags & LOG_FAILED) {
    history->progress.failed = record->number;
  } else {
    history->progress.finished = record->number;
  }
  if (record->flags & LOG_COMMITS) {
    history->progress.returned = record->number;
  }
  note_change(history->stream);
}

static void report_stream(struct stream *stream) {
  if (stream->definition) {
    union message message = shared_frame_message(stream->definition);
    checker_send(&message);
    shared_frame_release(stream->definition);
    stream->definition = NULL;
  }
  struct buffer members = {0};
  const struct history *history;
  SLIST_FOREACH(history, &stream->members, next) {
    buffer_append(&members, &history->progress, sizeof history->progress);
  }
  checker_send(MESSAGE(stream_progress, .key = stream->key, .members = field_of_buffer(&members)));
  buffer_free(&members);
}

void history_report_changes(void) {
  for (struct stream *stream; (stream = SLIST_FIRST(&changed));) {
    SLIST_REMOVE_HEAD(&changed, next_changed);
    stream->has_changed = false;
    report_stream(stream);
  }
}

// Returns NULL if the rank has not made that call yet, or if it has been dropped.
static const struct past_call *find_call(const struct history *history, long long number) {
  uint64_t later_calls = history->progress.count - (uint64_t)number;
  if ((uint64_t)number > history->progress.count || later_calls >= count_kept(history)) {
    return NULL;
  }
  return (const struct past_call *)history->calls.data + count_kept(history) - 1 - later_calls;
}

static struct history *first_member(long long key) {
  const struct stream *stream = find_stream(key);
  return stream ? SLIST_FIRST(&stream->members) : NULL;
}

void history_answer_digest(const struct message_query_digest *query) {
  long long digest = MESSAGE_NONE;
  bool members_differ = false;
  for (struct history *each = first_member(query->key); each; each = SLIST_NEXT(each, next)) {
    keep_only(each, each->progress.count - (uint64_t)query->verified);
    const struct past_call *call = find_call(each, query->number);
    if (call) {
      long long own = (long long)(call->digest >> 1);
      members_differ |= digest != MESSAGE_NONE && own != digest;
      digest = own;
    }
  }
  checker_send(
      MESSAGE(digest, .key = query->key, .digest = digest, .members_differ = members_differ));
}

void history_answer_calls(const struct message_query_calls *query) {
  struct buffer members = {0};
  for (struct history *each = first_member(query->key); each; each = SLIST_NEXT(each, next)) {
    const struct past_call *call = find_call(each, query->number);
    if (call) {
      struct member_call made = {.rank = each->rank, .flags = call->flags, .call = call->call};
      text_format(made.location, sizeof made.location, "%s", call->location);
      buffer_append(&members, &made, sizeof made);
    }
  }
  checker_send(MESSAGE(calls, .key = query->key, .members = field_of_buffer(&members)));
  buffer_free(&members);
}
