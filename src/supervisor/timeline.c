// Emptying the ranks' rings into the trace file. A rank is a process there, and a blocking call is
// a slice. Async work may overlap without nesting, so it is a pair of async events.
#include "supervisor/timeline.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <string.h>
#include <uv.h>

#include "base/clock.h"
#include "supervisor/peer.h"

#define DRAIN_MS 5

static struct destination file;
static uv_timer_t timer;
static struct buffer for_hub;

void timeline_relay(struct field events) {
  if (peers.is_spoke) {
    buffer_append(&for_hub, events.data, events.length);
  } else if (file.name) {
    writer_add(&file, events.data, events.length);
  }
}

static void send_to_hub(void) {
  if (for_hub.length > 0) {
    output_send(&peers.all->link, MESSAGE(trace_events, .json = field_of_buffer(&for_hub)));
    for_hub.length = 0;
  }
}

static void write_json(json_t *event) {
  char text[4096];
  size_t length = json_dumpb(event, text, sizeof text - 2, JSON_COMPACT | JSON_REAL_PRECISION(16));
  if (length > 0 && length <= sizeof text - 2) {
    text[length++] = ',';
    text[length++] = '\n';
    timeline_relay(field_of(text, length));
  }
  json_decref(event);
}

static json_t *text_of(char *text, size_t capacity) {
  size_t length = strnlen(text, capacity);
  text_repair_utf8(text, length);
  return length ? json_stringn(text, length) : NULL;
}
#define TEXT_OF(array) text_of(array, sizeof(array))

static json_t *mark(const char *phase, const char *call, int rank, uint64_t time) {
  return json_pack("{ss% ss ss si si sf}", "name", call, strcspn(call, "("), "cat", "collective",
                   "ph", phase, "pid", rank, "tid", rank, "ts",
                   (double)time / 1e3 + (double)peers.clock_offset);
}

static void write_event(struct trace_event event, int rank) {
  struct call_text call = call_describe(&event.call, event.receiving);
  json_t *first = mark(event.async ? "b" : "X", call.text, rank, event.began);
  json_object_set_new(first, "args",
                      json_pack("{si sI ss so* so* so*}", "rank", rank, "number",
                                (json_int_t)event.number, "call", call.text, "group",
                                TEXT_OF(event.group), "location", TEXT_OF(event.location),
                                "failure", TEXT_OF(event.failure)));
  if (!event.async) {
    json_object_set_new(first, "dur", json_real((double)(event.ended - event.began) / 1e3));
    write_json(first);
    return;
  }
  char id[48];
  text_format(id, sizeof id, "%d.%llu", rank, (unsigned long long)event.number);
  json_t *marks[] = {first, mark("e", call.text, rank, event.ended)};
  for (size_t i = 0; i < LENGTH(marks); i++) {
    json_object_set_new(marks[i], "id", json_string(id));
    write_json(marks[i]);
  }
}

bool timeline_is_behind(void) {
  return writer_is_behind() || (peers.is_spoke && output_is_behind());
}

void timeline_add(const struct trace_event *event, int rank) { write_event(*event, rank); }

static void drain(int slot) {
  struct trace_ring *ring = trace_ring(slot);
  uint64_t read = atomic_load(&ring->read);
  uint64_t end = read + size_min(atomic_load(&ring->written) - read, TRACE_RING_EVENTS);
  for (; read < end; read++) {
    write_event(ring->events[read % TRACE_RING_EVENTS], control.shared->ranks[slot].rank);
  }
  atomic_store(&ring->read, end);
  send_to_hub();
}

// A round ends early when the writer is behind, so the next round goes on with the next rank.
static void drain_all(uv_timer_t *handle) {
  static int next;
  for (int i = 0; i < control.shared->size && !timeline_is_behind(); i++) {
    drain(next);
    next = (next + 1) % control.shared->size;
  }
}

bool timeline_start(const char *path, struct error *error) {
  file.name = memory_copy_text(path);
  file.descriptor = peers.is_spoke ? 0 : open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file.descriptor < 0) {
    return error_set(error, "cannot write %s: %s", path, strerror(errno));
  }
  if (!trace_turn_on()) {
    return error_set(error, "--trace needs more memory than ulimit -v and -f leave");
  }
  uv_timer_init(uv_default_loop(), &timer);
  uv_timer_start(&timer, drain_all, DRAIN_MS, DRAIN_MS);
  return true;
}

void timeline_finish_rank(int slot) {
  if (!trace_is_on()) {
    return;
  }
  drain(slot);
  int rank = control.shared->ranks[slot].rank;
  struct trace_event last = trace_ring(slot)->current;
  if (last.began && !last.ended) {
    last.ended = clock_now();
    text_format(last.failure, sizeof last.failure, "unfinished");
    write_event(last, rank);
  }
  write_json(json_pack("{ss ss si s{so}}", "name", "process_name", "ph", "M", "pid", rank, "args",
                       "name", json_sprintf("rank %d", rank)));
  send_to_hub();
}
