// Starts and stops the links, serves them on a thread, and sends on them.
#include "control/rank_link.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "base/thread.h"
#include "control/doorbell.h"
#include "control/rank_link_state.h"
#include "control/rank_socket.h"

struct rank_links rank_links;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Our thread lasts as long as the process, and so does the descriptor that wakes it.
static int thread_wakeup = -1;
static atomic_bool is_polled, is_on_standby;

void rank_link_lock(void) { pthread_mutex_lock(&lock); }
void rank_link_unlock(void) { pthread_mutex_unlock(&lock); }

void rank_link_poll(void) {
  atomic_store_explicit(&is_polled, true, memory_order_relaxed);
  (void)rank_link_serve_all();
}

static void wake_thread(void) { (void)eventfd_write(thread_wakeup, 1); }

void rank_link_before_sleep(void) {
  atomic_store(&is_polled, false);
  if (atomic_load(&is_on_standby)) {
    wake_thread();
  }
}

static void *run_thread(void *unused) {
  for (;;) {
    bool stands_by = atomic_exchange(&is_polled, false);
    atomic_store(&is_on_standby, stands_by);
    struct pollfd watched[] = {{thread_wakeup, POLLIN}, {-1, POLLIN}};
    int timeout = stands_by ? STANDBY_MS : -1;
    if (!stands_by) {
      rank_link_lock();
      if (rank_links.by_slot && rank_link_serve_all()) {
        control_wake_self();
      }
      if (rank_links.by_slot) {
        watched[1].fd = rank_links.epoll;
        timeout = rank_link_has_timers() ? STANDBY_MS : -1;
      }
      rank_link_unlock();
    }
    if (poll(watched, LENGTH(watched), timeout) > 0 && watched[0].revents) {
      (void)eventfd_read(thread_wakeup, &(eventfd_t){0});
    }
  }
  return NULL;
}

struct link *rank_link_want(int slot) {
  if (!rank_links.by_slot[slot]) {
    struct link *link = rank_link_to(slot);
    if (!atomic_load(&rank_of(link)->port)) {
      doorbell_ring(&(struct doorbell_request){DOORBELL_NEEDS_ADDRESS, .slot = slot});
    }
    rank_link_connect_if_due(link, clock_now());
    wake_thread();
  }
  return rank_links.by_slot[slot];
}

bool rank_link_is_ready(int slot) { return rank_link_want(slot)->state >= LINK_READY; }

bool rank_link_is_closed(int slot) { return rank_link_want(slot)->state == LINK_CLOSED; }

void rank_link_send(int slot, const union message *message) {
  static struct buffer frame;
  struct link *link = rank_link_want(slot);
  if (link->state == LINK_CLOSED) {
    return;
  }
  link->has_only_probes = false;
  frame.length = 0;
  message_write(message, &frame);
  frame_encrypt(&frame, &link->reader.cipher);
  buffer_append(&link->output, frame.data, frame.length);
  if (link->state == LINK_READY) {
    rank_link_flush(link);
  }
}

// The lock is kept, so that the other threads leave the links alone. A forked child has neither
// those threads nor the control memory.
static void deliver_at_exit(void) {
  if (rank_links.pid == getpid()) {
    rank_link_lock();
    rank_link_deliver_rest();
  }
}

bool rank_link_start(rank_link_handler *handler, struct error *error) {
  process_raise_descriptor_limit(); // Each rank that we exchange with takes a descriptor.
  int port;
  int listener = rank_socket_listen(control.shared->address, &port, error);
  if (listener < 0) {
    return false;
  }
  int epoll = epoll_create1(EPOLL_CLOEXEC);
  bool has_thread = thread_wakeup >= 0;
  if (epoll < 0 || (!has_thread && (thread_wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)) {
    return error_set(error, "cannot listen for the other nodes: %s", strerror(errno));
  }
  rank_link_lock();
  rank_links.handler = handler;
  rank_links.pid = getpid();
  rank_links.listener = listener;
  rank_links.epoll = epoll;
  rank_links.by_slot = memory_zeroed((size_t)control.shared->world_size, sizeof(struct link *));
  rank_link_watch_listener(EPOLL_CTL_ADD);
  rank_link_unlock();
  (void)gethostname(control.self->host, sizeof control.self->host - 1);
  memcpy(control.self->address, control.shared->address, sizeof control.self->address);
  atomic_store(&control.self->port, port);
  doorbell_ring(&(struct doorbell_request){DOORBELL_LISTENS, .slot = control.slot});
  wake_thread();
  return has_thread || (atexit(deliver_at_exit) == 0 && thread_start(run_thread, NULL, error));
}

void rank_link_stop(void) {
  if (!rank_links.by_slot) {
    return;
  }
  rank_link_lock();
  rank_link_deliver_rest();
  while (!LIST_EMPTY(&rank_links.all)) {
    rank_link_free(LIST_FIRST(&rank_links.all));
  }
  while (!LIST_EMPTY(&rank_links.callers)) {
    rank_link_free(LIST_FIRST(&rank_links.callers));
  }
  close(rank_links.listener);
  close(rank_links.epoll);
  free(rank_links.by_slot);
  memset(&rank_links, 0, sizeof rank_links);
  rank_link_unlock();
  wake_thread();
}
