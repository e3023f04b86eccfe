// Groups of ranks. Recovery never repairs a gate. The members move on to a new gate instead, and
// each member derives the new key from the old key by itself.
#include "core/group.h"

#include <stdlib.h>

enum { KEY_RENEWAL = 1, KEY_FIRST_CHANNEL };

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
  open_queue(&group->collectives, group->key, group->member_slots, size, group->rank, false);
  group->collectives.gate.group_name = group->name;
  STAILQ_INIT(&group->in_flight.queue);
  return group;

fail:
  group_release(group);
  return NULL;
}

static void leave_gates(struct group *group, enum gate_leave_reason leave_reason) {
  gate_close_view(&group->in_flight.gate);
  gate_detach(&group->collectives.gate, leave_reason);
  for (int i = 0; group->channels && i < 2 * group->size; i++) {
    if (group->channels[i]) {
      gate_detach(&group->channels[i]->gate, leave_reason);
      free(group->channels[i]);
    }
  }
  free(group->channels);
  group->channels = NULL;
}

void group_release(struct group *group) {
  if (group && --group->references == 0) {
    leave_gates(group, group->is_freed ? GATE_FREED : GATE_DROPPED);
    free(group->world_ranks);
    free(group->member_slots);
    free(group);
  }
}

struct call_queue *group_channel(struct group *group, int peer, bool receiving) {
  if (!group->channels) {
    group->channels = memory_zeroed(2 * (size_t)group->size, sizeof(struct call_queue *));
  }
  struct call_queue **channel = &group->channels[2 * peer + receiving];
  if (!*channel) {
    int sender = receiving ? peer : group->rank;
    int receiver = receiving ? group->rank : peer;
    struct call_queue *queue = memory_zeroed(1, sizeof *queue);
    *channel = queue;
    queue->channel_slots[0] = group->member_slots[sender];
    queue->channel_slots[1] = group->member_slots[receiver];
    uint64_t pair = (uint64_t)sender << 32 | (uint64_t)receiver;
    open_queue(queue, digest_add(group->key, KEY_FIRST_CHANNEL + pair), queue->channel_slots, 2,
               receiving, true);
    queue->gate.group_name = group->name;
  }
  return *channel;
}

void group_each_queue(struct group *group, void (*visit)(struct call_queue *, void *),
                      void *context) {
  visit(&group->collectives, context);
  visit(&group->in_flight, context);
  for (int i = 0; group->channels && i < 2 * group->size; i++) {
    if (group->channels[i]) {
      visit(group->channels[i], context);
    }
  }
}

void group_renew(struct group *group, uint64_t epoch) {
  leave_gates(group, GATE_RESET);
  group->key = epoch ? digest_add(group->first_key, ~epoch) : digest_add(group->key, KEY_RENEWAL);
  group->collectives.gate.key = group->key;
}
