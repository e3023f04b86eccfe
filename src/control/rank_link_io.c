// A rank that wants a link asks its supervisor for the other rank's address, connects, and sends a
// greeting that proves the job's key. The other rank answers with its own greeting, and only then
// do messages travel. If both connect at once, the connection of the lower rank is kept.
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "control/rank_link_state.h"
#include "control/rank_socket.h"

#define RETRY_AFTER (100 * CLOCK_MILLISECOND)
// A caller that has not sent its greeting after this long is dropped.
#define GREETING_TIMEOUT (10 * CLOCK_SECOND)
#define FRAME_LIMIT (64 * MIB)

struct greeting {
  int rank;
  char tag[CIPHER_TAG_BYTES]; // of the first frame in this direction, which has no body
};

static void watch(struct link *link, int operation, bool writes) {
  link->watches_writes = writes;
  struct epoll_event event = {EPOLLIN | (writes ? EPOLLOUT : 0), {.ptr = link}};
  (void)epoll_ctl(rank_links.epoll, operation, link->descriptor, &event);
}

// A forked child may share the socket, so closing alone would leave it in the epoll set.
static void close_socket(struct link *link) {
  if (link->descriptor >= 0) {
    (void)epoll_ctl(rank_links.epoll, EPOLL_CTL_DEL, link->descriptor, NULL);
    close(link->descriptor);
    link->descriptor = -1;
  }
  link->reader.bytes.length = link->reader.consumed = 0;
}

static void close_link(struct link *link) {
  rank_links.unready_count -= link->state < LINK_READY;
  link->state = LINK_CLOSED;
  link->silent_since = clock_now();
  close_socket(link);
  buffer_free(&link->output);
}

void rank_link_free(struct link *link) {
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
void rank_link_flush(struct link *link) {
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
  rank_links.unready_count--;
  link->state = LINK_READY;
  link->silent_since = 0;
  link->reader.bytes.length = 0;
  rank_link_flush(link);
}

struct link *rank_link_to(int slot) {
  if (!rank_links.by_slot[slot]) {
    struct link *link = rank_links.by_slot[slot] = memory_zeroed(1, sizeof *link);
    *link = (struct link){.slot = slot, .descriptor = -1};
    link->reader = (struct frame_reader){.limit = FRAME_LIMIT, .is_encrypted = true};
    link->reader.cipher = cipher_for(slot);
    link->reader.cipher.sent = link->reader.cipher.received = 1; // The greetings come first.
    LIST_INSERT_HEAD(&rank_links.all, link, list);
    rank_links.unready_count++;
  }
  return rank_links.by_slot[slot];
}

void rank_link_connect_if_due(struct link *link, uint64_t now) {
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
  struct link *link = slot < 0 ? NULL : rank_link_to(slot);
  if (link && (link->state == LINK_WANTED ||
               (link->state < LINK_READY && rank_of(link)->rank < control.self->rank))) {
    close_socket(link);
    link->descriptor = caller->descriptor;
    caller->descriptor = -1;
    watch(link, EPOLL_CTL_MOD, false);
    (void)send_greeting(link);
    make_ready(link);
  }
  rank_link_free(caller);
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
    rank_link_free(link);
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
      rank_links.handler(link->slot, &message);
    }
    if (bytes < 0 || status != FRAME_INCOMPLETE) {
      close_link(link);
      return;
    }
  }
}

void rank_link_watch_listener(int operation) {
  (void)epoll_ctl(rank_links.epoll, operation, rank_links.listener, &(struct epoll_event){EPOLLIN});
}

static void accept_callers(void) {
  for (int descriptor; (descriptor = rank_socket_accept(rank_links.listener)) >= 0;) {
    struct link *caller = memory_zeroed(1, sizeof *caller);
    *caller = (struct link){.slot = -1,
                            .state = LINK_GREETED,
                            .descriptor = descriptor,
                            .retry_at = clock_now() + GREETING_TIMEOUT};
    LIST_INSERT_HEAD(&rank_links.callers, caller, list);
    watch(caller, EPOLL_CTL_ADD, false);
  }
  if (errno == EMFILE || errno == ENFILE) {
    rank_link_watch_listener(EPOLL_CTL_DEL);
    rank_links.accept_again_at = clock_now() + RETRY_AFTER;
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
    rank_link_flush(link);
    read_messages(link);
  }
}

bool rank_link_has_timers(void) {
  return rank_links.unready_count > 0 || !LIST_EMPTY(&rank_links.callers) ||
         rank_links.accept_again_at;
}

static void run_timers(void) {
  uint64_t now = clock_now();
  struct link *link;
  LIST_FOREACH (link, &rank_links.all, list) {
    if (link->state == LINK_WANTED || (link->state < LINK_READY && has_ended(link))) {
      rank_link_connect_if_due(link, now);
    }
  }
  for (struct link *caller = LIST_FIRST(&rank_links.callers), *next; caller; caller = next) {
    next = LIST_NEXT(caller, list);
    if (now >= caller->retry_at) {
      rank_link_free(caller);
    }
  }
  if (rank_links.accept_again_at && now >= rank_links.accept_again_at) {
    rank_links.accept_again_at = 0;
    rank_link_watch_listener(EPOLL_CTL_ADD);
  }
}

// Returns whether any socket had an event.
bool rank_link_serve_all(void) {
  struct epoll_event events[64];
  int count = LENGTH(events);
  int total = 0;
  while (count == LENGTH(events)) {
    count = epoll_wait(rank_links.epoll, events, LENGTH(events), 0);
    for (int i = 0; i < count; i++, total++) {
      if (events[i].data.ptr) {
        serve(events[i].data.ptr);
      } else {
        accept_callers();
      }
    }
  }
  if (rank_link_has_timers()) {
    run_timers();
  }
  return total > 0;
}
