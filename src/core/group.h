// Groups of ranks, and the queues in which their calls wait.
#pragma once

#include <sys/queue.h>

#include "backend/backend.h"

struct request;

// The calls that pass through one gate, in order. A group has one queue for its collectives, and
// one for each channel. A channel carries the sends with one tag from one rank to another: its
// member 0 sends, and its member 1 receives. Each tag also has a queue for the receives from any
// rank, whose gate has only this rank. See core/match.h.
struct call_queue {
  struct gate gate;
  int channel_slots[2];
  const struct tag_queues *siblings; // the queues with the same tag
  bool is_for_any;
  int next_sender;              // of a queue for any rank: the one that it looks at first
  STAILQ_HEAD(, request) queue; // only the engine uses this field and the next
  LIST_ENTRY(call_queue) active;
};

struct tag_queues {
  uint64_t tag; // must be first, for key_compare
  struct tag_queues *next;
  struct call_queue *from_any;
  struct call_queue *channels[]; // two for each member, to it and from it; made at first use
};

// Stands for the sender of a receive from any member.
#define GROUP_ANY (-2)

struct group {
  const struct backend *backend;
  char name[CONTROL_GROUP_NAME_BYTES];
  int size;
  int rank;
  int *world_ranks;
  int *member_slots; // each member's slot in the control memory
  uint64_t first_key;
  uint64_t key; // changes with each reset
  struct call_queue collectives;
  struct call_queue in_flight; // see core/in_flight.h; its gate is a view of that of `collectives`
  atomic_int orphans;          // of that queue, until they are freed
  bool is_kept;                // by bind/in_flight.c
  struct tag_queues *tags;     // a list
  void *tags_by_number;        // a tree of the same
  struct rank_range range;     // the members, or else some more ranks
  int references;
  bool is_freed; // the script has freed the group, and not the collector
};

// Makes a group without waiting for any other rank. Members that give the same identity and the
// same ranks get the same group. Returns NULL on failure.
struct group *group_create(const char *identity, size_t identity_length, const int *world_ranks,
                           int size, const struct backend *backend, struct error *error);
// Drops a reference. The last reference may be dropped only when no call is pending.
void group_release(struct group *group);

// It is known only for a member on this node, and only if the group has made a collective.
static inline bool group_is_freed_by(const struct group *group, int member) {
  struct gate_area *area = group->collectives.gate.area;
  return area && atomic_load(&gate_area_members(area)[member].leave_reason) == GATE_FREED;
}

struct call_queue *group_channel(struct group *group, int peer, bool receiving, uint32_t tag);
// Calls `visit` for the queues of the collectives, and for each channel that has been made.
void group_each_queue(struct group *group, void (*visit)(struct call_queue *, void *),
                      void *context);

// Leaves all the group's gates for new ones, which the other members reach when they do the same.
// With an `epoch` of 0, the new key follows from the current key. Any other `epoch` names the new
// gates by itself, so members meet there however often each has renewed the group before.
void group_renew(struct group *group, uint64_t epoch);
