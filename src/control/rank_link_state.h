// What the files of the links between ranks share. rank_link.c has their thread, rank_link_io.c
// their connections, and rank_link_delivery.c what is known about the delivery of their messages.
#pragma once

#include <sys/queue.h>

#include "control/rank_link.h"

// While another thread keeps polling, our thread looks at the sockets only this often. If it waited
// for them too, it would take that thread's core for every message.
#define STANDBY_MS 2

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

extern struct rank_links {
  rank_link_handler *handler;
  pid_t pid;
  int listener, epoll;
  uint64_t accept_again_at; // while we have run out of descriptors
  struct link **by_slot;    // NULL unless the links have been started
  LIST_HEAD(link_list, link) all, callers;
  int unready_count;
  uint64_t probed_at;
} rank_links;

static inline struct rank_slot *rank_of(const struct link *link) {
  return &control.shared->ranks[link->slot];
}

static inline bool has_ended(const struct link *link) {
  return atomic_load(&rank_of(link)->state) != RANK_RUNNING;
}

// Finds or makes the link to a slot. rank_link_want also begins to connect a new one.
struct link *rank_link_to(int slot);
struct link *rank_link_want(int slot);
void rank_link_connect_if_due(struct link *link, uint64_t now);
void rank_link_flush(struct link *link);
void rank_link_free(struct link *link);
// `operation` is epoll_ctl's.
void rank_link_watch_listener(int operation);
bool rank_link_has_timers(void);
bool rank_link_serve_all(void);
// Waits briefly until the other hosts have all that we have sent.
void rank_link_deliver_rest(void);
