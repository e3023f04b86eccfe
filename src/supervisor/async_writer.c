// Writing off the loop. The descriptors are shared with the user's shell, so they cannot be made
// non-blocking; one batch at a time goes to a thread of libuv's pool.
#include "supervisor/async_writer.h"

#include <errno.h>
#include <string.h>
#include <uv.h>

#define BACKLOG_LIMIT (4 * MIB)

// A run of bytes for one destination. Only the pool's thread touches those of the batch in flight.
struct run {
  struct destination *destination;
  size_t bytes;
  int error;
};

struct batch {
  struct buffer runs, data;
};

static struct writer_events events;
static struct batch filling, in_flight;
static uv_prepare_t before_poll;
static uv_work_t work;

static struct run *runs_of(const struct batch *batch, size_t *count) {
  *count = batch->runs.length / sizeof(struct run);
  return (struct run *)batch->runs.data;
}

static void write_batch(uv_work_t *request) {
  size_t count;
  struct run *runs = runs_of(&in_flight, &count);
  const char *data = in_flight.data.data;
  for (size_t i = 0; i < count; data += runs[i++].bytes) {
    if (!descriptor_write_all(runs[i].destination->descriptor, data, runs[i].bytes)) {
      runs[i].error = errno;
    }
  }
}

void writer_fail(struct destination *destination, int error_number) {
  if (!destination->error) {
    destination->error = error_number;
    events.on_error(destination);
  }
}

static void on_batch_written(uv_work_t *request, int status) {
  size_t count;
  struct run *runs = runs_of(&in_flight, &count);
  for (size_t i = 0; i < count; i++) {
    if (runs[i].error) {
      writer_fail(runs[i].destination, runs[i].error);
    }
  }
  in_flight.runs.length = in_flight.data.length = 0;
  events.on_progress();
}

static void dispatch(uv_prepare_t *handle) {
  if (in_flight.data.length == 0 && filling.data.length > 0) {
    struct batch spare = in_flight;
    in_flight = filling;
    filling = spare;
    uv_queue_work(uv_default_loop(), &work, write_batch, on_batch_written);
  }
}

void writer_start(struct writer_events handlers) {
  events = handlers;
  uv_prepare_init(uv_default_loop(), &before_poll);
  uv_prepare_start(&before_poll, dispatch);
}

void writer_add(struct destination *destination, const char *data, size_t bytes) {
  if (destination->error || bytes == 0) {
    return;
  }
  size_t count;
  struct run *runs = runs_of(&filling, &count);
  if (count > 0 && runs[count - 1].destination == destination) {
    runs[count - 1].bytes += bytes;
  } else {
    buffer_append(&filling.runs, &(struct run){destination, bytes, 0}, sizeof(struct run));
  }
  buffer_append(&filling.data, data, bytes);
}

size_t writer_backlog(void) { return filling.data.length + in_flight.data.length; }

bool writer_is_behind(void) { return writer_backlog() >= BACKLOG_LIMIT; }
