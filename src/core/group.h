// Groups of ranks, and the lanes in which their calls queue.
#pragma once

#include <sys/queue.h>

#include "backend/backend.h"

struct request;

// Calls that are matched in order through one gate: a group's collectives, or a channel, which
// carries the sends from one rank to another. A channel's member 0 sends and its member 1 receives.
struct call_queue {
  struct gate gate;
  bool is_channel;
  int channel_ranks[2];
  STAILQ_HEAD(, request) queue; // the engine's
  LIST_ENTRY(call_queue) active;
};

struct group {
  const struct backend *backend;
  int size;
  int rank;
  int *world_ranks;
  int *local_ranks;
  uint64_t first_key;
  uint64_t key; // changes with each reset
  struct call_queue collectives;
  struct call_queue **channels; // to and from each member, made at first use
  int references;
  bool is_freed; // by the script, and not by the collector
};

// Members that give the same identity get the same group. Waits for nobody. NULL on failure.
struct group *group_create(const char *identity, size_t identity_length, const int *world_ranks,
                           int size, const struct backend *backend, struct error *error);
// Drops a reference. The last one must go only when no call is pending.
void group_release(struct group *group);

struct call_queue *group_channel(struct group *group, int peer, bool receiving);
// Calls `visit` for each lane that exists.
void group_each_queue(struct group *group, void (*visit)(struct call_queue *, void *),
                      void *context);

// Leaves all gates for fresh ones, which the other members reach when they do the same. An `era`
// other than 0 names them, however often each member has done this before.
void group_renew(struct group *group, uint64_t era);
// The same for one channel, after a failure.
void group_renew_channel(struct call_queue *channel);
