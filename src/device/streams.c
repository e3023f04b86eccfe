// Waits for streams and events, and keeps those that are not in use.
#include "device/streams.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "base/clock.h"

// A wait yields for this long. After that it naps for a small share of the time that it has waited.
#define YIELD_FOR CLOCK_MILLISECOND
#define LONGEST_NAP CLOCK_MILLISECOND

static _Atomic uint64_t default_timeout = CLOCK_NEVER;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct buffer spare_streams, spare_events;
static void *timer_events[2];

static const struct accelerator *vendor(void) { return accelerator_device()->accelerator; }

void streams_set_timeout(uint64_t timeout) { atomic_store(&default_timeout, timeout); }

// The time is added up step by step, so that a long step in which the job was suspended counts
// little.
static bool await(bool (*query)(void *, bool *, struct error *), void *subject, uint64_t timeout,
                  struct error *error) {
  bool is_done = false;
  for (uint64_t waited = 0, before = clock_now(); query(subject, &is_done, error) && !is_done;) {
    if (waited >= timeout) {
      return error_set(error, "the device has not finished its work after %g s",
                       (double)timeout / 1e9);
    }
    if (waited < YIELD_FOR) {
      sched_yield();
    } else {
      nanosleep(&(struct timespec){.tv_nsec = (long)size_min(waited / 32, LONGEST_NAP)}, NULL);
    }
    uint64_t now = clock_now();
    waited += size_min(now - before, 100 * CLOCK_MILLISECOND);
    before = now;
  }
  return is_done;
}

bool streams_await(void *stream, struct error *error) {
  return await(vendor()->query_stream, stream, atomic_load(&default_timeout), error);
}

bool streams_await_event(void *event, struct error *error) {
  return await(vendor()->query_event, event, atomic_load(&default_timeout), error);
}

bool streams_await_without_timeout(void *stream, struct error *error) {
  return await(vendor()->query_stream, stream, CLOCK_NEVER, error);
}

static bool take_spare(struct buffer *spares, void **handle) {
  pthread_mutex_lock(&lock);
  bool has_spare = spares->length > 0;
  if (has_spare) {
    spares->length -= sizeof *handle;
    memcpy(handle, spares->data + spares->length, sizeof *handle);
  }
  pthread_mutex_unlock(&lock);
  return has_spare;
}

static void add_spare(struct buffer *spares, void **handle) {
  if (*handle) {
    pthread_mutex_lock(&lock);
    buffer_append(spares, handle, sizeof *handle);
    pthread_mutex_unlock(&lock);
    *handle = NULL;
  }
}

bool streams_take(void **stream, struct error *error) {
  return *stream || take_spare(&spare_streams, stream) || vendor()->new_stream(stream, error);
}

// An event is made when it is first recorded, since not every runtime can wait for a fresh one.
bool streams_record(void **event, void *stream, struct error *error) {
  return (*event || take_spare(&spare_events, event) || vendor()->new_event(event, false, error)) &&
         vendor()->record_event(*event, stream, error);
}

void streams_give_back(void **stream) { add_spare(&spare_streams, stream); }

void streams_give_back_event(void **event) { add_spare(&spare_events, event); }

// A query is cheaper than an event, and in a loop of collectives the main stream is usually idle.
bool streams_mark_main(void **event, struct error *error) {
  bool is_idle = false;
  return accelerator_enter(error) &&
         vendor()->query_stream(accelerator_stream(), &is_idle, error) &&
         (is_idle || streams_record(event, accelerator_stream(), error));
}

bool streams_order_after(void *stream, void *event, struct error *error) {
  return !event || vendor()->stream_wait_event(stream, event, error);
}

bool streams_poll_event(void *event, bool *has_happened, struct error *error) {
  return accelerator_enter(error) && vendor()->query_event(event, has_happened, error);
}

bool streams_mark_timer(bool is_end, void *stream, struct error *error) {
  void **event = &timer_events[is_end];
  return (*event || vendor()->new_event(event, true, error)) &&
         vendor()->record_event(*event, stream, error);
}

bool streams_read_timer(double *seconds, struct error *error) {
  float milliseconds = 0;
  bool read = vendor()->event_elapsed(&milliseconds, timer_events[0], timer_events[1], error);
  *seconds = (double)milliseconds / 1e3;
  return read;
}
