// A cache of device memory, with a list of blocks for each size.
#include "device/pool.h"

#include <stdlib.h>

#include "device/size_class.h"

#define SMALLEST_BYTES ((size_t)512)
// Requests up to this size are rounded up to a size class. Rounding a larger one could waste the
// gigabytes that it needs in order to fit.
#define ROUNDED_BYTES (64 * MIB)

struct pool_block {
  struct pool_block *next;
  char *data;
  size_t bytes;
};

static struct pool_block **list_for(struct pool *pool, size_t bytes) {
  return &pool->cached[size_class_of(size_max(bytes, SMALLEST_BYTES)).index];
}

static struct pool_block *take_cached(struct pool *pool, size_t bytes) {
  pthread_mutex_lock(&pool->lock);
  struct pool_block **link = list_for(pool, bytes);
  while (*link && (*link)->bytes < bytes) {
    link = &(*link)->next;
  }
  struct pool_block *block = *link;
  if (block) {
    *link = block->next;
  }
  pthread_mutex_unlock(&pool->lock);
  return block;
}

bool pool_empty(struct pool *pool) {
  bool any = false;
  pthread_mutex_lock(&pool->lock);
  for (size_t i = 0; i < POOL_SIZE_CLASSES; i++) {
    while (pool->cached[i]) {
      struct pool_block *block = pool->cached[i];
      any = true;
      pool->cached[i] = block->next;
      pool->free(block->data);
      free(block);
    }
  }
  pthread_mutex_unlock(&pool->lock);
  return any;
}

bool pool_allocate(struct pool *pool, struct allocation *allocation, size_t bytes,
                   struct error *error) {
  struct pool_block *block = take_cached(pool, bytes);
  if (!block) {
    size_t rounded =
        bytes > ROUNDED_BYTES ? bytes : size_class_of(size_max(bytes, SMALLEST_BYTES)).block_bytes;
    char *data;
    if (!pool->allocate(&data, rounded, error) &&
        !(pool_empty(pool) && pool->allocate(&data, rounded, error))) {
      return false;
    }
    block = memory_zeroed(1, sizeof *block);
    *block = (struct pool_block){.data = data, .bytes = rounded};
  }
  *allocation = (struct allocation){block->data, bytes, DEVICE_NOT_SHARED, block};
  return true;
}

void pool_release(struct pool *pool, const struct allocation *allocation) {
  struct pool_block *block = allocation->owner;
  pthread_mutex_lock(&pool->lock);
  struct pool_block **list = list_for(pool, block->bytes);
  block->next = *list;
  *list = block;
  pthread_mutex_unlock(&pool->lock);
}
