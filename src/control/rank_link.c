// A rank that wants a link asks its supervisor for the other rank's address, connects, and sends a
// greeting that proves the job's key. The other rank answers with its own greeting, and only then
// do messages travel. If both connect at once, the connection of the lower rank is kept.
#include "control/rank_link.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "base/thread.h"
#include "control/doorbell.h"
#include "control/rank_socket.h"

// While another thread keeps polling, our thread looks at the sockets only this often. If it waited
// for them too, it would take that thread's core for every message.
#define STANDBY_MS 2
#define RETRY_AFTER (100 * CLOCK_MILLISECOND)
// A caller that has not sent its greeting after this long is dropped.
#define GREETING_TIMEOUT (10 * CLOCK_SECOND)
#define CLOSE_TIMEOUT CLOCK_SECOND
#define PROBE_INTERVAL (200 * CLOCK_MILLISECOND)
#define FRAME_LIMIT (64 * MIB)

struct greeting {
  int rank;
  char tag[CIPHER_TAG_BYTES]; // of the first frame in this direction, which has no body
};

enum link_state { LINK_WANTED, LINK_CONNECTING, LINK_GREETED, LINK_READY, LINK_CLOSED };

struct link {
  int slot; // -1 for a caller whose greeting has not come yet
  enum link_state state;
  int descriptor;
  bool watches_writes;
  bool has_only_probes;       // all else that we have sent is known to have been delivered
  struct frame_reader reader; // Its cipher serves both directions.
  struct buffer output;       // frames that the kernel has not taken yet
  uint64_t retry_at;          // for a caller, when it is dropped
  uint64_t silent_since;      // when the other host began to owe us an answer, or 0
  LIST_ENTRY(link) list;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  rank_link_handler *handler;
  pid_t pid;
  int listener, epoll;
  uint64_t accept_again_at; // while we have run out of descriptors
  struct link **by_slot;    // NULL unless the links have been started
  LIST_HEAD(link_list, link) all, callers;
  int unready_count;
  uint64_t probed_at;
} links;

// Our thread lasts as long as the process, and so does the descriptor that wakes it.
static int thread_wakeup = -1;
static atomic_bool is_polled, is_on_standby;

void rank_link_lock(void) { pthread_mutex_lock(&lock); }
void rank_link_unlock(void) { pthread_mutex_unlock(&lock); }

static struct rank_slot *rank_of(const struct link *link) {
  return &control.shared->ranks[link->slot];
}

static bool has_ended(const struct link *link) {
  return atomic_load(&rank_of(link)->state) != RANK_RUNNING;
}

static void watch(struct link *link, int operation, bool writes) {
  link->watches_writes = writes;
  struct epoll_event event = {EPOLLIN | (writes ? EPOLLOUT : 0), {.ptr = link}};
  (void)epoll_ctl(links.epoll, operation, link->descriptor, &event);
}

// A forked child may share the socket, so closing alone would leave it in the epoll set.
static void close_socket(struct link *link) {
  if (link->descriptor >= 0) {
    (void)epoll_ctl(links.epoll, EPOLL_CTL_DEL, link->descriptor, NULL);
    close(link->descriptor);
    link->descriptor = -1;
  }
  link->reader.bytes.length = link->reader.consumed = 0;
}

static void close_link(struct link *link) {
  links.unready_count -= link->state < LINK_READY;
  link->state = LINK_CLOSED;
  link->silent_since = clock_now();
  close_socket(link);
  buffer_free(&link->output);
}

static void free_link(struct link *link) {
  close_socket(link);
  LIST_REMOVE(link, list);
  buffer_free(&link->reader.bytes);
  buffer_free(&link->output);
  free(link);
}

static struct cipher cipher_for(int slot) {
  return cipher_between(control.shared->key, control.self->rank, control.shared->ranks[slot].rank);
}

static bool send_greeting(const struct link *link) {
  struct greeting greeting = {control.self->rank};
  struct cipher cipher = cipher_for(link->slot);
  cipher_encrypt(&cipher, (char *)&greeting, sizeof greeting.rank, 0);
  return send(link->descriptor, &greeting, sizeof greeting, MSG_NOSIGNAL) == sizeof greeting;
}

// Returns the slot of the rank that has sent the greeting, or -1 if it is not one of this job.
static int check_greeting(const struct link *link) {
  struct greeting greeting;
  memcpy(&greeting, link->reader.bytes.data, sizeof greeting);
  int slot = control_find_slot(greeting.rank);
  if (slot < 0 || control_is_local(slot)) {
    return -1;
  }
  struct cipher cipher = cipher_for(slot);
  return cipher_decrypt(&cipher, (char *)&greeting, sizeof greeting.rank, 0) ? slot : -1;
}

// A failed write needs no handling here: reading finds the link closed.
static void flush(struct link *link) {
  ssize_t sent = 0;
  if (link->output.length > 0) {
    sent = send(link->descriptor, link->output.data, link->output.length, MSG_NOSIGNAL);
  }
  if (sent < 0) {
    sent = errno == EAGAIN || errno == EINTR ? 0 : (ssize_t)link->output.length;
  }
  buffer_drop_front(&link->output, (size_t)sent);
  if (link->watches_writes != (link->output.length > 0)) {
    watch(link, EPOLL_CTL_MOD, link->output.length > 0);
  }
}

static void make_ready(struct link *link) {
  links.unready_count--;
  link->state = LINK_READY;
  link->silent_since = 0;
  link->reader.bytes.length = 0;
  flush(link);
}

static struct link *link_to(int slot) {
  if (!links.by_slot[slot]) {
    struct link *link = links.by_slot[slot] = memory_zeroed(1, sizeof *link);
    *link = (struct link){.slot = slot, .descriptor = -1};
    link->reader = (struct frame_reader){.limit = FRAME_LIMIT, .is_encrypted = true};
    link->reader.cipher = cipher_for(slot);
    link->reader.cipher.sent = link->reader.cipher.received = 1; // The greetings come first.
    LIST_INSERT_HEAD(&links.all, link, list);
    links.unready_count++;
  }
  return links.by_slot[slot];
}

static void connect_if_due(struct link *link, uint64_t now) {
  int port = atomic_load(&rank_of(link)->port);
  if (has_ended(link)) {
    close_link(link);
  } else if (link->state == LINK_WANTED && port && now >= link->retry_at) {
    link->retry_at = now + RETRY_AFTER;
    link->silent_since = link->silent_since ? link->silent_since : now;
    link->descriptor = rank_socket_connect(rank_of(link)->address, port);
    if (link->descriptor >= 0) {
      link->state = LINK_CONNECTING;
      watch(link, EPOLL_CTL_ADD, true);
    }
  }
}

static void retry_later(struct link *link) {
  close_socket(link);
  link->state = LINK_WANTED;
}

static void admit(struct link *caller) {
  int slot = check_greeting(caller);
  struct link *link = slot < 0 ? NULL : link_to(slot);
  if (link && (link->state == LINK_WANTED ||
               (link->state < LINK_READY && rank_of(link)->rank < control.self->rank))) {
    close_socket(link);
    link->descriptor = caller->descriptor;
    caller->descriptor = -1;
    watch(link, EPOLL_CTL_MOD, false);
    (void)send_greeting(link);
    make_ready(link);
  }
  free_link(caller);
}

// Returns the bytes read, 0 if none have come, or -1 if the connection has ended.
static ssize_t read_some(struct link *link, size_t limit) {
  static char scratch[64 * KIB];
  ssize_t bytes = recv(link->descriptor, scratch, size_min(limit, sizeof scratch), 0);
  if (bytes <= 0) {
    return bytes < 0 && (errno == EAGAIN || errno == EINTR) ? 0 : -1;
  }
  buffer_append(&link->reader.bytes, scratch, (size_t)bytes);
  return bytes;
}

static void read_greeting(struct link *link) {
  bool has_closed = read_some(link, sizeof(struct greeting) - link->reader.bytes.length) < 0;
  if (!has_closed && link->reader.bytes.length < sizeof(struct greeting)) {
    return;
  }
  if (link->slot < 0 && has_closed) {
    free_link(link);
  } else if (link->slot < 0) {
    admit(link);
  } else if (!has_closed && check_greeting(link) == link->slot) {
    make_ready(link);
  } else {
    retry_later(link);
  }
}

// A full read may have left more behind it, and a caller relies on having seen all that has come.
static void read_messages(struct link *link) {
  for (ssize_t bytes = 64 * KIB; bytes == 64 * KIB;) {
    bytes = read_some(link, SIZE_MAX);
    struct frame frame;
    union message message;
    enum frame_status status;
    while ((status = frame_read(&link->reader, &frame)) == FRAME_READY &&
           message_read(frame, &message)) {
      links.handler(link->slot, &message);
    }
    if (bytes < 0 || status != FRAME_INCOMPLETE) {
      close_link(link);
      return;
    }
  }
}

static void watch_listener(int operation) {
  (void)epoll_ctl(links.epoll, operation, links.listener, &(struct epoll_event){EPOLLIN});
}

static void accept_callers(void) {
  for (int descriptor; (descriptor = rank_socket_accept(links.listener)) >= 0;) {
    struct link *caller = memory_zeroed(1, sizeof *caller);
    *caller = (struct link){.slot = -1,
                            .state = LINK_GREETED,
                            .descriptor = descriptor,
                            .retry_at = clock_now() + GREETING_TIMEOUT};
    LIST_INSERT_HEAD(&links.callers, caller, list);
    watch(caller, EPOLL_CTL_ADD, false);
  }
  if (errno == EMFILE || errno == ENFILE) {
    watch_listener(EPOLL_CTL_DEL);
    links.accept_again_at = clock_now() + RETRY_AFTER;
  }
}

static void serve(struct link *link) {
  if (link->state == LINK_CONNECTING && send_greeting(link)) {
    link->state = LINK_GREETED;
    link->silent_since = 0;
    watch(link, EPOLL_CTL_MOD, false);
  } else if (link->state == LINK_CONNECTING) {
    retry_later(link);
  } else if (link->state == LINK_GREETED) {
    read_greeting(link);
  } else if (link->state == LINK_READY) {
    flush(link);
    read_messages(link);
  }
}

static bool has_timers(void) {
  return links.unready_count > 0 || !LIST_EMPTY(&links.callers) || links.accept_again_at;
}

static void run_timers(void) {
  uint64_t now = clock_now();
  struct link *link;
  LIST_FOREACH (link, &links.all, list) {
    if (link->state == LINK_WANTED || (link->state < LINK_READY && has_ended(link))) {
      connect_if_due(link, now);
    }
  }
  for (struct link *caller = LIST_FIRST(&links.callers), *next; caller; caller = next) {
    next = LIST_NEXT(caller, list);
    if (now >= caller->retry_at) {
      free_link(caller);
    }
  }
  if (links.accept_again_at && now >= links.accept_again_at) {
    links.accept_again_at = 0;
    watch_listener(EPOLL_CTL_ADD);
  }
}

// Returns whether any socket had an event.
static bool serve_all(void) {
  struct epoll_event events[64];
  int count = LENGTH(events);
  int total = 0;
  while (count == LENGTH(events)) {
    count = epoll_wait(links.epoll, events, LENGTH(events), 0);
    for (int i = 0; i < count; i++, total++) {
      if (events[i].data.ptr) {
        serve(events[i].data.ptr);
      } else {
        accept_callers();
      }
    }
  }
  if (has_timers()) {
    run_timers();
  }
  return total > 0;
}

void rank_link_poll(void) {
  atomic_store_explicit(&is_polled, true, memory_order_relaxed);
  (void)serve_all();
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
      if (links.by_slot && serve_all()) {
        control_wake_self();
      }
      if (links.by_slot) {
        watched[1].fd = links.epoll;
        timeout = has_timers() ? STANDBY_MS : -1;
      }
      rank_link_unlock();
    }
    if (poll(watched, LENGTH(watched), timeout) > 0 && watched[0].revents) {
      (void)eventfd_read(thread_wakeup, &(eventfd_t){0});
    }
  }
  return NULL;
}

static struct link *wanted_link(int slot) {
  if (!links.by_slot[slot]) {
    struct link *link = link_to(slot);
    if (!atomic_load(&rank_of(link)->port)) {
      doorbell_ring(&(struct doorbell_request){DOORBELL_NEEDS_ADDRESS, .slot = slot});
    }
    connect_if_due(link, clock_now());
    wake_thread();
  }
  return links.by_slot[slot];
}

bool rank_link_is_ready(int slot) { return wanted_link(slot)->state >= LINK_READY; }

bool rank_link_is_closed(int slot) { return wanted_link(slot)->state == LINK_CLOSED; }

void rank_link_send(int slot, const union message *message) {
  static struct buffer frame;
  struct link *link = wanted_link(slot);
  if (link->state == LINK_CLOSED) {
    return;
  }
  link->has_only_probes = false;
  frame.length = 0;
  message_write(message, &frame);
  frame_encrypt(&frame, &link->reader.cipher);
  buffer_append(&link->output, frame.data, frame.length);
  if (link->state == LINK_READY) {
    flush(link);
  }
}

static bool has_delivered(const struct link *link) {
  return link->state == LINK_READY && link->output.length == 0 &&
         rank_socket_has_delivered(link->descriptor);
}

bool rank_link_has_delivered(int slot) { return has_delivered(wanted_link(slot)); }

bool rank_link_has_delivered_all(void) {
  struct link *link;
  LIST_FOREACH (link, &links.all, list) {
    if (!has_ended(link) && !link->has_only_probes && !has_delivered(link)) {
      return false;
    }
  }
  return true;
}

// Any frame will do as a probe, since it is the other host's kernel that acknowledges it. So a rank
// that is stopped or starved is not taken for a cut link.
static void probe(struct link *link, uint64_t now, bool *is_node_probed) {
  if (!has_delivered(link)) {
    uint64_t last_heard = now - size_min(rank_socket_silent_for(link->descriptor), now);
    link->silent_since = link->silent_since ? size_max(link->silent_since, last_heard) : now;
  } else if (is_node_probed[rank_of(link)->node]) {
    link->silent_since = 0;
  } else {
    is_node_probed[rank_of(link)->node] = true;
    rank_link_send(link->slot, MESSAGE(heartbeat));
    link->has_only_probes = true;
    link->silent_since = now;
  }
}

void rank_link_probe(uint64_t now, uint64_t waited) {
  if (!links.by_slot || now - links.probed_at < size_max(PROBE_INTERVAL, waited / 8)) {
    return;
  }
  bool follows_probe = now - links.probed_at < 2 * size_max(PROBE_INTERVAL, waited / 8);
  links.probed_at = now;
  bool *is_node_probed = memory_zeroed((size_t)control.shared->node_count, sizeof(bool));
  struct silent_link worst = {0};
  struct link *link;
  LIST_FOREACH (link, &links.all, list) {
    if (has_ended(link)) {
      continue;
    }
    if (link->state == LINK_READY) {
      link->silent_since = follows_probe ? link->silent_since : 0;
      probe(link, now, is_node_probed);
    }
    if (link->silent_since && link->silent_since < now &&
        now - link->silent_since > worst.silent_for) {
      worst = (struct silent_link){rank_of(link)->rank, now - link->silent_since, now};
    }
  }
  free(is_node_probed);
  control.self->silent_link = worst;
}

static void deliver_at_exit(void);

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
  links.handler = handler;
  links.pid = getpid();
  links.listener = listener;
  links.epoll = epoll;
  links.by_slot = memory_zeroed((size_t)control.shared->world_size, sizeof(struct link *));
  watch_listener(EPOLL_CTL_ADD);
  rank_link_unlock();
  (void)gethostname(control.self->host, sizeof control.self->host - 1);
  memcpy(control.self->address, control.shared->address, sizeof control.self->address);
  atomic_store(&control.self->port, port);
  doorbell_ring(&(struct doorbell_request){DOORBELL_LISTENS, .slot = control.slot});
  wake_thread();
  return has_thread || (atexit(deliver_at_exit) == 0 && thread_start(run_thread, NULL, error));
}

// Closing a socket that has unread bytes discards those that it has not delivered yet. So we end
// our side of each link, and wait until the other rank has seen that or has all our bytes.
static bool can_close_all(void) {
  bool can_close = true;
  struct link *link;
  LIST_FOREACH (link, &links.all, list) {
    if (link->state == LINK_READY && link->output.length == 0 && !has_delivered(link)) {
      (void)shutdown(link->descriptor, SHUT_WR);
    }
    bool owes_bytes = link->state == LINK_READY ? !has_delivered(link) : link->output.length > 0;
    can_close &= !owes_bytes || has_ended(link) || atomic_load(&rank_of(link)->stopped_since);
  }
  return can_close;
}

static void deliver_rest(void) {
  uint64_t deadline = clock_now() + CLOSE_TIMEOUT;
  while (!can_close_all() && clock_now() < deadline) {
    (void)poll(&(struct pollfd){links.epoll, POLLIN}, 1, STANDBY_MS);
    (void)serve_all();
  }
}

// The lock is kept, so that the other threads leave the links alone. A forked child has neither
// those threads nor the control memory.
static void deliver_at_exit(void) {
  if (links.pid == getpid()) {
    rank_link_lock();
    deliver_rest();
  }
}

void rank_link_stop(void) {
  if (!links.by_slot) {
    return;
  }
  rank_link_lock();
  deliver_rest();
  while (!LIST_EMPTY(&links.all)) {
    free_link(LIST_FIRST(&links.all));
  }
  while (!LIST_EMPTY(&links.callers)) {
    free_link(LIST_FIRST(&links.callers));
  }
  close(links.listener);
  close(links.epoll);
  free(links.by_slot);
  memset(&links, 0, sizeof links);
  rank_link_unlock();
  wake_thread();
}
