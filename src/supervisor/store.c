// The job's key-value store. Values are opaque bytes, except that `add` needs a value that is a
// decimal number. base/message_types.h lists the operations.
//
// A reader gets a large value in pieces, and asks for each piece when it has the one before. So
// every supervisor on the way holds at most one piece for each reader.
#include "supervisor/store.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "control/control.h"

#define PIECE_BYTES (128 * KIB)
// How often we look whether a rank is left to set the keys that the others wait for.
#define CHECK_MS 100

// The readers share a value with its record, so that a later set cannot change what they read.
struct value {
  int references;
  size_t length;
  char bytes[]; // with a NUL after them
};

// A key that is set, or that somebody waits for.
struct record {
  struct field key;
  struct value *value; // NULL until the key is set
  LIST_HEAD(, reader) waiters;
};

// A get that is under way. It first waits in a record, and then reads a value.
struct reader {
  struct link *link;
  long long rank, request_id;
  bool needs_other_rank; // nothing but another rank's set can end its wait
  struct record *awaited;
  struct value *value;
  size_t offset; // of the next piece
  LIST_ENTRY(reader) in_record, in_rank;
};

LIST_HEAD(reader_list, reader);

static void *records;
// By world rank. A rank has several readers only if a signal handler uses the store during a get.
static struct reader_list *readers;
static int reader_count;
static uv_timer_t check_timer;

static int compare_keys(const void *first, const void *second) {
  const struct field *a = &((const struct record *)first)->key;
  const struct field *b = &((const struct record *)second)->key;
  if (a->length != b->length) {
    return a->length < b->length ? -1 : 1;
  }
  return memcmp(a->data, b->data, a->length);
}

// Returns NULL if no memory is left.
static struct record *record_for(struct field key) {
  struct record **found = tfind(&(struct record){.key = key}, &records, compare_keys);
  if (found) {
    return *found;
  }
  struct record *record = memory_zeroed(1, sizeof *record + key.length);
  record->key = (struct field){memcpy(record + 1, key.data, key.length), key.length};
  if (!tsearch(record, &records, compare_keys)) {
    free(record);
    return NULL;
  }
  return record;
}

static void release_value(struct value *value) {
  if (value && --value->references == 0) {
    free(value);
  }
}

static void reply(struct link *link, long long rank, long long request_id, struct field value,
                  bool has_more) {
  link_send(link, MESSAGE(store_reply, .rank = rank, .request_id = request_id, .value = value,
                          .has_more = has_more, .failure_kind = field_of_text(NULL),
                          .culprits = field_of_text(NULL)));
}

static void drop_if_unused(struct record *record) {
  if (!record->value && LIST_EMPTY(&record->waiters)) {
    tdelete(record, &records, compare_keys);
    free(record);
  }
}

static void stop_waiting(struct reader *reader) {
  struct record *record = reader->awaited;
  LIST_REMOVE(reader, in_record);
  reader->awaited = NULL;
  drop_if_unused(record);
}

static void remove_reader(struct reader *reader) {
  if (reader->awaited) {
    stop_waiting(reader);
  }
  release_value(reader->value);
  LIST_REMOVE(reader, in_rank);
  free(reader);
  reader_count--;
}

static void send_piece(struct reader *reader) {
  size_t left = reader->value->length - reader->offset;
  struct field piece = field_of(reader->value->bytes + reader->offset, size_min(left, PIECE_BYTES));
  reader->offset += piece.length;
  reply(reader->link, reader->rank, reader->request_id, piece, piece.length < left);
  if (piece.length == left) {
    remove_reader(reader);
  }
}

static void start_reading(struct reader *reader) {
  reader->value = reader->awaited->value;
  reader->value->references++;
  stop_waiting(reader);
  send_piece(reader);
}

static void set(struct record *record, struct field bytes) {
  release_value(record->value);
  record->value = memory_zeroed(1, sizeof *record->value + bytes.length + 1);
  record->value->references = 1;
  record->value->length = bytes.length;
  memcpy(record->value->bytes, bytes.data, bytes.length);
  for (struct reader *reader = LIST_FIRST(&record->waiters), *next; reader; reader = next) {
    next = LIST_NEXT(reader, in_record);
    start_reading(reader);
  }
}

// Returns the total, or an empty field if the record holds something other than a number.
static struct field add(struct record *record, struct field amount) {
  double total = strtod(amount.data, NULL);
  if (record->value) {
    char *end;
    total += strtod(record->value->bytes, &end);
    if (end != record->value->bytes + record->value->length) {
      return field_of_text(NULL);
    }
  }
  char text[32];
  set(record, (struct field){text, text_format(text, sizeof text, "%.17g", total)});
  return field_of(record->value->bytes, record->value->length);
}

static int state_of(int rank) {
  return atomic_load(&control.shared->ranks[control_find_slot(rank)].state);
}

static void remove_readers_of(int rank) {
  for (struct reader *reader = LIST_FIRST(&readers[rank]), *next; reader; reader = next) {
    next = LIST_NEXT(reader, in_rank);
    remove_reader(reader);
  }
}

static bool waits_for_other_rank(int rank) {
  const struct reader *latest = LIST_FIRST(&readers[rank]);
  return latest && latest->awaited && latest->needs_other_rank;
}

// Fails the get of each rank that still runs, and blames the ranks that are in this state.
static void fail_waiters(int culprit_state) {
  struct buffer culprits = {0};
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    if (state_of(rank) == culprit_state) {
      buffer_append(&culprits, &rank, sizeof rank);
    }
  }
  const char *kind = culprit_state == RANK_FAILED ? "peer_failed" : "peer_exited";
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    struct reader *reader = LIST_FIRST(&readers[rank]);
    if (reader) {
      // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see LIST_REMOVE change the head.
      link_send(reader->link, MESSAGE(store_reply, .rank = rank, .request_id = reader->request_id,
                                      .value = field_of_text(NULL), .has_more = false,
                                      .failure_kind = field_of_text(kind),
                                      .culprits = field_of_buffer(&culprits)));
      remove_reader(reader);
    }
  }
  buffer_free(&culprits);
}

// A rank's requests arrive before the news of its end, so no set can still be on its way from it.
static void check_for_ended_ranks(uv_timer_t *timer) {
  int culprit_state = RANK_RUNNING;
  bool can_be_set = false;
  for (int rank = 0; rank < control.shared->world_size; rank++) {
    int state = state_of(rank);
    if (state == RANK_RUNNING) {
      can_be_set |= !waits_for_other_rank(rank);
    } else {
      remove_readers_of(rank);
      culprit_state = culprit_state == RANK_FAILED ? RANK_FAILED : state;
    }
  }
  if (culprit_state != RANK_RUNNING && !can_be_set) {
    fail_waiters(culprit_state);
  }
  if (reader_count == 0) {
    uv_timer_stop(timer);
  }
}

static bool asks_for(const struct message_store_request *request, const char *operation) {
  return strcmp(request->operation.data, operation) == 0;
}

static void add_reader(struct link *link, const struct message_store_request *request,
                       struct record *record) {
  struct reader *reader = memory_zeroed(1, sizeof *reader);
  *reader = (struct reader){.link = link,
                            .rank = request->rank,
                            .request_id = request->request_id,
                            .needs_other_rank = asks_for(request, "wait"),
                            .awaited = record};
  LIST_INSERT_HEAD(&readers[request->rank], reader, in_rank);
  LIST_INSERT_HEAD(&record->waiters, reader, in_record);
  reader_count++;
  if (record->value) {
    start_reading(reader);
  }
  if (reader_count > 0 && !uv_is_active((uv_handle_t *)&check_timer)) {
    uv_timer_start(&check_timer, check_for_ended_ranks, CHECK_MS, CHECK_MS);
  }
}

static bool holds(const struct record *record, struct field expected) {
  const struct value *value = record->value;
  if (!value || expected.length == 0) {
    return !value && expected.length == 0;
  }
  return value->length == expected.length &&
         memcmp(value->bytes, expected.data, value->length) == 0;
}

static struct field answer_for(bool is_true) { return field_of_text(is_true ? "true" : NULL); }

static void begin_request(struct link *link, const struct message_store_request *request) {
  struct record *record = record_for(request->key);
  struct field answer = field_of_text(NULL);
  if (record && asks_for(request, "set")) {
    set(record, request->value);
  } else if (record && asks_for(request, "add")) {
    answer = add(record, request->value);
  } else if (record && asks_for(request, "has")) {
    answer = answer_for(record->value);
  } else if (record && asks_for(request, "delete")) {
    answer = answer_for(record->value);
    release_value(record->value);
    record->value = NULL;
  } else if (record && asks_for(request, "compare_set")) {
    answer = answer_for(holds(record, request->expected));
    if (answer.length > 0) {
      set(record, request->value);
    }
  } else if (record) {
    add_reader(link, request, record);
    return;
  }
  if (record) {
    drop_if_unused(record);
  }
  reply(link, request->rank, request->request_id, answer, false);
}

// The get may have ended while the request was on its way, and then nothing is to be done.
static void continue_get(const struct message_store_request *request) {
  struct reader *reader = LIST_FIRST(&readers[request->rank]);
  while (reader && reader->request_id != request->request_id) {
    reader = LIST_NEXT(reader, in_rank);
  }
  if (!reader) {
    return;
  }
  if (asks_for(request, "next") && reader->value) {
    send_piece(reader);
  } else if (asks_for(request, "expire") && reader->awaited) {
    reply(reader->link, reader->rank, reader->request_id, field_of_text(NULL), false);
    remove_reader(reader);
  } else if (asks_for(request, "cancel")) {
    remove_reader(reader);
  }
}

void store_serve(struct link *link, const struct message_store_request *request) {
  if (!readers) {
    readers = memory_zeroed((size_t)control.shared->world_size, sizeof *readers);
    uv_timer_init(uv_default_loop(), &check_timer);
  }
  if (asks_for(request, "next") || asks_for(request, "expire") || asks_for(request, "cancel")) {
    continue_get(request);
  } else {
    begin_request(link, request);
  }
}
