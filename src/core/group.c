// Groups of ranks. Recovery never repairs a gate. The members move on to a new gate instead, and
// each member derives the new key from the old key by itself.
#include "core/group.h"

#include <search.h>
#include <stdlib.h>

enum { KEY_RENEWAL = 1, KEY_FROM_ANY, KEY_FIRST_CHANNEL };

static void open_queue(struct call_queue *queue, uint64_t key, const int *slots, int size,
                       int member, bool is_channel) {
  queue->gate = (struct gate){.key = key,
                              .size = size,
                              .member = member,
                              .member_slots = slots,
                              .buffer_bytes =
                                  is_channel ? GATE_CHANNEL_BUFFER_BYTES : gate_buffer_bytes(size),
                              .is_channel = is_channel,
                              .channel.key = key};
  for (int i = 0; i < size && !queue->gate.is_multi_node; i++) {
    queue->gate.is_multi_node = !control_is_local(slots[i]);
  }
  if (queue->gate.is_multi_node) {
    queue->gate.buffer_bytes = gate_multi_node_buffer_bytes(size);
  }
  STAILQ_INIT(&queue->queue);
}

static struct rank_range find_range(const int *ranks, int size) {
  struct rank_range range = {ranks[0], size > 1 ? ranks[1] - ranks[0] : 1, size};
  for (int i = 2; i < size; i++) {
    if (ranks[i] - ranks[i - 1] != range.step) {
      return (struct rank_range){0, 1, control.shared->world_size};
    }
  }
  return range;
}

struct group *group_create(const char *identity, size_t identity_length, const int *world_ranks,
                           int size, const struct backend *backend, struct error *error) {
  if (!control_ensure(error)) {
    return NULL;
  }
  struct group *group = memory_zeroed(1, sizeof *group);
  *group = (struct group){.backend = backend, .size = size, .rank = -1, .references = 1};
  group->world_ranks = memory_zeroed((size_t)size, sizeof *group->world_ranks);
  group->member_slots = memory_zeroed((size_t)size, sizeof *group->member_slots);
  for (size_t i = 0; i < identity_length; i++) {
    group->key = digest_add(group->key, (uint8_t)identity[i]);
  }
  for (int member = 0; member < size; member++) {
    group->key = digest_add(group->key, (uint64_t)world_ranks[member]);
    group->world_ranks[member] = world_ranks[member];
    group->member_slots[member] = control_find_slot(world_ranks[member]);
    if (group->member_slots[member] < 0) {
      error_set(error, "the world has no rank %d", world_ranks[member]);
      goto fail;
    }
    if (group->member_slots[member] == control.slot) {
      group->rank = member;
    }
  }
  if (group->rank < 0) {
    error_set(error, "rank %d is not a member of the group", control.self->rank);
    goto fail;
  }
  group->first_key = group->key;
  group->range = find_range(world_ranks, size);
  open_queue(&group->collectives, group->key, group->member_slots, size, group->rank, false);
  group->collectives.gate.group_name = group->name;
  STAILQ_INIT(&group->in_flight.queue);
  return group;

fail:
  group_release(group);
  return NULL;
}

static void each_send_queue(struct group *group, void (*visit)(struct call_queue *, void *),
                            void *context) {
  for (const struct tag_queues *queues = group->tags; queues; queues = queues->next) {
    if (queues->from_any) { // It comes first, since its requests may move on to the channels.
      visit(queues->from_any, context);
    }
    for (int i = 0; i < 2 * group->size; i++) {
      if (queues->channels[i]) {
        visit(queues->channels[i], context);
      }
    }
  }
}

static void close_queue(struct call_queue *queue, void *leave_reason) {
  gate_detach(&queue->gate, *(const enum gate_leave_reason *)leave_reason);
  free(queue);
}

static void leave_gates(struct group *group, enum gate_leave_reason leave_reason) {
  gate_close_view(&group->in_flight.gate);
  gate_detach(&group->collectives.gate, leave_reason);
  each_send_queue(group, close_queue, &leave_reason);
  tdestroy(group->tags_by_number, free);
  group->tags = group->tags_by_number = NULL;
}

void group_release(struct group *group) {
  if (group && --group->references == 0) {
    leave_gates(group, group->is_freed ? GATE_FREED : GATE_DROPPED);
    free(group->world_ranks);
    free(group->member_slots);
    free(group);
  }
}

static struct tag_queues *queues_of(struct group *group, uint64_t tag) {
  struct tag_queues **found = tfind(&tag, &group->tags_by_number, key_compare);
  if (found) {
    return *found;
  }
  struct tag_queues *queues =
      memory_zeroed(1, sizeof *queues + 2 * (size_t)group->size * sizeof(struct call_queue *));
  queues->tag = tag;
  queues->next = group->tags;
  group->tags = queues;
  (void)tsearch(queues, &group->tags_by_number, key_compare);
  return queues;
}

static struct call_queue *open_send_queue(const struct group *group, int peer, bool receiving,
                                          uint32_t tag) {
  struct call_queue *queue = memory_zeroed(1, sizeof *queue);
  uint64_t key = digest_add(group->key, (uint64_t)tag << 32);
  if (peer == GROUP_ANY) {
    key = digest_add(digest_add(key, KEY_FROM_ANY), (uint64_t)group->rank);
    open_queue(queue, key, &group->member_slots[group->rank], 1, 0, false);
    queue->is_for_any = true;
  } else {
    int sender = receiving ? peer : group->rank;
    int receiver = receiving ? group->rank : peer;
    queue->channel_slots[0] = group->member_slots[sender];
    queue->channel_slots[1] = group->member_slots[receiver];
    uint64_t pair = (uint64_t)sender << 32 | (uint64_t)receiver;
    open_queue(queue, digest_add(key, KEY_FIRST_CHANNEL + pair), queue->channel_slots, 2, receiving,
               true);
  }
  queue->gate.group_name = group->name;
  return queue;
}

// A receive from any rank looks at every channel, perhaps on the background thread. So the script's
// thread makes them all here, and that thread changes nothing.
// NOLINTNEXTLINE(misc-no-recursion): it goes one level deep.
struct call_queue *group_channel(struct group *group, int peer, bool receiving, uint32_t tag) {
  struct tag_queues *queues = queues_of(group, tag);
  struct call_queue **channel =
      peer == GROUP_ANY ? &queues->from_any : &queues->channels[2 * peer + receiving];
  if (!*channel) {
    *channel = open_send_queue(group, peer, receiving, tag);
    (*channel)->siblings = queues;
    for (int sender = 0; peer == GROUP_ANY && sender < group->size; sender++) {
      (void)group_channel(group, sender, true, tag);
    }
  }
  return *channel;
}

void group_each_queue(struct group *group, void (*visit)(struct call_queue *, void *),
                      void *context) {
  visit(&group->collectives, context);
  visit(&group->in_flight, context);
  each_send_queue(group, visit, context);
}

void group_renew(struct group *group, uint64_t epoch) {
  leave_gates(group, GATE_RESET);
  group->key = epoch ? digest_add(group->first_key, ~epoch) : digest_add(group->key, KEY_RENEWAL);
  group->collectives.gate.key = group->key;
}
