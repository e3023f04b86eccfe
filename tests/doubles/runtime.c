// What the doubles of the vendors' runtimes share.
#include "runtime.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"

struct runtime_devices runtime_visible;
static pid_t initialized_pid;
static const char *initialized_vendor = "";
static struct range { char *begin, *end; } pinned[8];

bool runtime_init(const char *vendor) {
  RULE(!initialized_pid || initialized_pid == getpid(), "the runtime begins after a fork");
  if (initialized_pid) {
    RULE(strcmp(vendor, initialized_vendor) == 0, "%s begins beside %s", vendor,
         initialized_vendor);
    return false;
  }
  char variable[64];
  text_format(variable, sizeof variable, "DOUBLE_%s_DEVICES", vendor);
  const char *count = getenv(variable) ? getenv(variable) : getenv("DOUBLE_DEVICES");
  runtime_visible.count = count ? (int)strtol(count, NULL, 10) : 1;
  for (int i = 0; i < runtime_visible.count; i++) {
    runtime_visible.physical[i] = i;
  }
  initialized_pid = getpid();
  initialized_vendor = vendor;
  return true;
}

const char *runtime_vendor(void) { return initialized_pid == getpid() ? initialized_vendor : ""; }

static int find_device(const char *entry, size_t length, int physical) {
  int found = -1;
  if (strncmp(entry, "GPU-", 4) != 0) {
    char *end;
    long index = strtol(entry, &end, 10);
    return end == entry || index >= physical ? -1 : (int)index;
  }
  for (int device = 0; device < physical; device++) {
    char start[16];
    text_format(start, sizeof start, "GPU-%08x", (unsigned)(device + 16) * 0x01010101U);
    if (strncmp(entry, start, size_min(length, strlen(start))) == 0) {
      found = found == -1 ? device : -2;
    }
  }
  return found;
}

void runtime_filter(const char *list) {
  struct runtime_devices kept = {0};
  for (const char *next = list; next && kept.count < runtime_visible.count;) {
    size_t length = strcspn(next, ",");
    int device = find_device(next, length, runtime_visible.count);
    if (device < 0) {
      break;
    }
    kept.physical[kept.count++] = runtime_visible.physical[device];
    next += length + (next[length] == ',');
  }
  if (list) {
    runtime_visible = kept;
  }
}

void *runtime_pin(size_t bytes) {
  for (size_t i = 0; i < LENGTH(pinned); i++) {
    if (!pinned[i].begin) {
      pinned[i].begin = memory_zeroed(1, bytes);
      pinned[i].end = pinned[i].begin + bytes;
      return pinned[i].begin;
    }
  }
  return NULL;
}

bool runtime_is_pinned(const void *memory, size_t bytes) {
  size_t i = 0;
  while (i < LENGTH(pinned) &&
         ((const char *)memory < pinned[i].begin || (const char *)memory + bytes > pinned[i].end)) {
    i++;
  }
  return i < LENGTH(pinned);
}

static void *check_pinned(const void *memory, size_t bytes) {
  RULE(runtime_is_pinned(memory, bytes), "an async copy uses host memory that is not pinned");
  return (void *)memory;
}

void runtime_delay(void) {
  int delay = double_fault("slow_stream");
  if (delay > 0) {
    usleep((useconds_t)delay);
  }
}

struct copy {
  char *to;
  const char *from;
  size_t bytes;
};

static void run_copy(void *argument) {
  const struct copy *copy = argument;
  runtime_delay();
  memcpy(copy->to, copy->from, copy->bytes);
}

void runtime_copy(void *to, const void *from, size_t bytes, unsigned kind, void *stream) {
  RULE(kind >= 1 && kind <= 3, "no such kind of copy");
  struct copy copy = {
      kind == 2 ? check_pinned(to, bytes) : double_device_pointer(to, bytes, "a copy's target"),
      kind == 1 ? check_pinned(from, bytes) : double_device_pointer(from, bytes, "a copy's source"),
      bytes};
  RULE(copy.to >= copy.from + copy.bytes || copy.from >= copy.to + copy.bytes, "a copy overlaps");
  if (stream) {
    double_enqueue(stream, run_copy, &copy, sizeof copy);
  } else {
    run_copy(&copy);
  }
}

bool runtime_is_idle(void *stream) { return double_has_run(stream, double_enqueued(stream)); }

struct event {
  struct double_stream *stream;
  size_t number;
  bool is_timed;
  uint64_t time;
};

bool runtime_has_happened(void *event) {
  const struct event *self = event;
  RULE(self->stream, "a query of an event that was never recorded");
  return double_has_run(self->stream, self->number);
}

static void await_event(void *event) {
  const struct event *self = event;
  RULE(self->stream, "a wait for an event that was never recorded");
  double_wait(self->stream, self->number);
}

void runtime_stream_wait_event(void *stream, void *event) {
  double_enqueue(stream, await_event, event, sizeof(struct event));
}

void *runtime_new_event(bool is_timed) {
  struct event *event = memory_zeroed(1, sizeof *event);
  event->is_timed = is_timed;
  return event;
}

static void note_time(void *argument) { (*(struct event **)argument)->time = clock_now(); }

void runtime_record(void *event, void *stream) {
  struct event *self = event;
  self->stream = stream;
  self->number = self->is_timed ? double_enqueue(stream, note_time, &event, sizeof event)
                                : double_enqueued(stream);
}

bool runtime_event_elapsed(float *milliseconds, const void *start, const void *end) {
  const struct event *first = start;
  const struct event *last = end;
  RULE(first && last && first->is_timed && last->is_timed && first->stream && last->stream,
       "the time between events that were not recorded with timing");
  if (!double_has_run(first->stream, first->number) ||
      !double_has_run(last->stream, last->number)) {
    return false;
  }
  *milliseconds = (float)(last->time - first->time) / 1e6F;
  return true;
}
