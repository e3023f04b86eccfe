// The table of gate areas. The stores of every change are ordered so that a rank which dies in the
// middle of the change leaks one area at worst, and leaves the lists intact.
#include "control/gate_area.h"

#include <errno.h>
#include <sched.h>
#include <string.h>

static size_t bytes_before_buffers(int size) {
  size_t per_member = sizeof(struct gate_line_pair) + sizeof(struct gate_member);
  return size_round_up(sizeof(struct gate_area) + (size_t)size * per_member +
                           failure_bytes(size, control.shared->world_size),
                       CONTROL_SPACING);
}

char *gate_area_buffers(struct gate_area *area) {
  return (char *)area + bytes_before_buffers(area->size);
}

bool gate_area_try_lock(void) {
  pthread_mutex_t *lock = &control.shared->gates.lock;
  int error_number = pthread_mutex_trylock(lock);
  return error_number == 0 || (error_number == EOWNERDEAD && pthread_mutex_consistent(lock) == 0);
}

bool gate_area_lock_briefly(void) {
  for (int tries = 0; tries < 100; tries++, sched_yield()) {
    if (gate_area_try_lock()) {
      return true;
    }
  }
  return false;
}

void gate_area_unlock(void) { pthread_mutex_unlock(&control.shared->gates.lock); }

// Stores a link of a list. The fences keep the compiler from moving other stores across this one.
static void set_link(uint64_t *link, uint64_t offset) {
  atomic_signal_fence(memory_order_seq_cst);
  *link = offset;
  atomic_signal_fence(memory_order_seq_cst);
}

static uint64_t *bucket_of(uint64_t key) {
  struct gate_table *table = &control.shared->gates;
  return &table->buckets[key % LENGTH(table->buckets)];
}

// This also frees each area in the key's bucket that all its members have released.
struct gate_area *gate_area_find(uint64_t key) {
  struct gate_area *found = NULL;
  for (uint64_t *link = bucket_of(key); *link;) {
    uint64_t offset = *link;
    struct gate_area *area = gate_area_at(offset);
    if (atomic_load(&area->released) == area->holders) {
      uint64_t *freed = &control.shared->gates.freed[area->size_class];
      set_link(link, area->next);
      set_link(&area->next, *freed);
      set_link(freed, offset);
    } else {
      if (area->key == key) {
        found = area;
      }
      link = &area->next;
    }
  }
  return found;
}

static uint64_t allocate(int size_class) {
  struct gate_table *table = &control.shared->gates;
  uint64_t offset = table->freed[size_class];
  if (offset) {
    set_link(&table->freed[size_class], gate_area_at(offset)->next);
  } else if (control.shared->bytes - table->untouched >= (size_t)1 << size_class) {
    offset = table->untouched;
    set_link(&table->untouched, offset + ((size_t)1 << size_class));
  }
  return offset;
}

struct gate_area *gate_area_open(uint64_t key, const int *slots, int size, size_t buffer_bytes,
                                 bool is_channel) {
  struct gate_area *area = gate_area_find(key);
  if (area) {
    return area;
  }
  int local_members = 0;
  for (int i = 0; i < size; i++) {
    local_members += control_is_local(slots[i]);
  }
  bool is_multi_node = local_members < size;
  if (is_multi_node && is_channel) { // Its one member here keeps the buffers to itself.
    buffer_bytes = 0;
  }
  size_t bytes = bytes_before_buffers(size) + 2 * (size_t)size * buffer_bytes;
  int size_class = 64 - __builtin_clzl(bytes - 1);
  uint64_t offset = allocate(size_class);
  if (!offset) {
    return NULL;
  }
  area = gate_area_at(offset);
  memset(area, 0, sizeof *area + (size_t)size * sizeof(struct gate_line_pair));
  area->size = size;
  area->size_class = size_class;
  area->buffer_bytes = (uint32_t)buffer_bytes;
  area->holders = local_members + (is_multi_node && !is_channel);
  area->is_multi_node = is_multi_node;
  area->is_channel = is_channel;
  area->key = key;
  area->next = *bucket_of(key);
  for (int i = 0; i < size; i++) {
    gate_area_members(area)[i] = (struct gate_member){slots[i], GATE_PRESENT};
  }
  set_link(bucket_of(key), offset);
  return area;
}

void gate_area_release_hold(struct gate_area *area) {
  uint64_t key = area->key;
  int holders = area->holders;
  // If the lock is busy, the next gate_area_find in this bucket frees the area.
  if (atomic_fetch_add(&area->released, 1) + 1 == holders && gate_area_try_lock()) {
    gate_area_find(key);
    gate_area_unlock();
  }
}

void gate_area_release(struct gate_area *area, int member, enum gate_leave_reason leave_reason) {
  atomic_store(&gate_area_members(area)[member].leave_reason, (int)leave_reason);
  gate_area_release_hold(area);
}

bool gate_area_fail(struct gate_area *area, const struct failure *failure) {
  uint64_t posted = 0;
  if (!atomic_compare_exchange_strong(&area->failed_at, &posted, failure->sequence)) {
    while (area->is_multi_node && failure->sequence < posted &&
           !atomic_compare_exchange_weak(&area->failed_at, &posted, failure->sequence)) {
    }
    return false;
  }
  memcpy(gate_area_failure(area), failure, failure_bytes(failure->members, failure->world_size));
  atomic_store(&area->failure_written, true);
  return true;
}
