// The allocator of CPU tensors. A large one gets a segment of its own; small ones share slabs,
// which are segments cut into blocks of one size.
#include "device/cpu/heap.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "device/cpu/segment.h"
#include "device/size_class.h"

#define LARGEST_BLOCK (512 * KIB)
// The number of size classes up to LARGEST_BLOCK.
#define SIZE_CLASSES 48

struct slab {
  LIST_ENTRY(slab) with_room;
  struct segment *segment;
  size_t blocks_in_use;
  size_t untouched; // the offset from which no block has been handed out
  void *freed;      // a list threaded through the freed blocks
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, slab) slabs_with_room[SIZE_CLASSES];

static bool has_room(const struct slab *slab, struct size_class class) {
  return slab->freed || slab->segment->bytes - slab->untouched >= class.block_bytes;
}

static bool allocate_block(struct allocation *allocation, struct error *error) {
  struct size_class class = size_class_of(allocation->bytes);
  struct slab *slab = LIST_FIRST(&slabs_with_room[class.index]);
  if (!slab) {
    size_t slab_bytes = class.block_bytes <= 16 * KIB ? 256 * KIB : 4 * MIB;
    struct segment *segment = segment_acquire(slab_bytes, false, error);
    if (!segment) {
      return false;
    }
    slab = memory_zeroed(1, sizeof *slab);
    slab->segment = segment;
    LIST_INSERT_HEAD(&slabs_with_room[class.index], slab, with_room);
  }
  if (slab->freed) {
    allocation->data = slab->freed;
    slab->freed = *(void **)slab->freed;
  } else {
    allocation->data = slab->segment->data + slab->untouched;
    slab->untouched += class.block_bytes;
  }
  slab->blocks_in_use++;
  if (!has_room(slab, class)) {
    LIST_REMOVE(slab, with_room);
  }
  allocation->owner = slab;
  allocation->heap_offset =
      slab->segment->offset + (uint64_t)(allocation->data - slab->segment->data);
  return true;
}

static void release_block(const struct allocation *allocation) {
  struct size_class class = size_class_of(allocation->bytes);
  struct slab *slab = allocation->owner;
  if (!has_room(slab, class)) {
    LIST_INSERT_HEAD(&slabs_with_room[class.index], slab, with_room);
  }
  *(void **)allocation->data = slab->freed;
  slab->freed = allocation->data;
  if (--slab->blocks_in_use == 0) {
    LIST_REMOVE(slab, with_room);
    segment_release(slab->segment);
    free(slab);
  }
}

static bool allocate_segment(struct allocation *allocation, struct error *error) {
  struct segment *segment = segment_acquire(allocation->bytes, true, error);
  if (segment) {
    allocation->data = segment->data;
    allocation->heap_offset = segment->offset;
    allocation->owner = segment;
  }
  return segment != NULL;
}

bool heap_allocate(struct allocation *allocation, size_t bytes, struct error *error) {
  *allocation = (struct allocation){.bytes = bytes};
  pthread_mutex_lock(&lock);
  bool allocated = bytes <= LARGEST_BLOCK ? allocate_block(allocation, error)
                                          : allocate_segment(allocation, error);
  pthread_mutex_unlock(&lock);
  return allocated;
}

void heap_release(const struct allocation *allocation) {
  pthread_mutex_lock(&lock);
  if (allocation->bytes <= LARGEST_BLOCK) {
    release_block(allocation);
  } else {
    segment_release(allocation->owner);
  }
  pthread_mutex_unlock(&lock);
}
