// A cache of device memory, since the vendors' allocators are slow and freeing stalls the device.
// A block is reused on the stream that last used it, so nothing has to wait. Thread-safe.
#pragma once

#include <pthread.h>

#include "device/device.h"

// Four sizes for each doubling.
#define POOL_SIZE_CLASSES 256

struct pool {
  bool (*allocate)(char **data, size_t bytes, struct error *error);
  void (*free)(char *data);
  pthread_mutex_t lock;
  struct pool_block *cached[POOL_SIZE_CLASSES];
};

// When the device is full, this frees all cached blocks and tries again.
bool pool_allocate(struct pool *pool, struct allocation *allocation, size_t bytes,
                   struct error *error);
void pool_release(struct pool *pool, const struct allocation *allocation);
// Frees all cached blocks, and returns whether there were any.
bool pool_empty(struct pool *pool);
