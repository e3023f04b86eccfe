// Windows on other ranks' heaps. A window covers a heap from its start, and is grown in place of
// being mapped anew, which keeps its page tables. Only the pages that we have read cost anything.
#include "backend/shm/window.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "control/control.h"
#include "control/descriptor_client.h"

#define GROWTH (16 * MIB)

static struct window {
  char *data;
  size_t bytes;
} windows[NODE_RANK_LIMIT];
static int opened[NODE_RANK_LIMIT]; // the slots that have a window, the oldest first
static int opened_count;

RARE static void *map_heap(const struct rank_slot *owner, size_t bytes) {
  int descriptor = descriptor_client_open(control.shared->descriptor_socket, owner->pid,
                                          owner->heap_descriptor, O_RDONLY);
  if (descriptor < 0) {
    return MAP_FAILED;
  }
  void *data = mmap(NULL, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
  close(descriptor);
  if (data != MAP_FAILED) {
    (void)madvise(data, bytes, MADV_DONTDUMP);
    (void)madvise(data, bytes, MADV_DONTFORK);
  }
  return data;
}

const char *window_open(int slot, uint64_t end, struct error *error) {
  struct window *window = &windows[slot];
  if (end <= window->bytes) {
    return window->data;
  }
  const struct rank_slot *owner = &control.shared->ranks[slot];
  size_t bytes = size_round_up(end, GROWTH);
  void *data = window->data ? mremap(window->data, window->bytes, bytes, MREMAP_MAYMOVE)
                            : map_heap(owner, bytes);
  if (data == MAP_FAILED) {
    error_set(error, "cannot map the tensors of rank %d through /proc/%d/fd: %s", owner->rank,
              owner->pid, strerror(errno));
    return NULL;
  }
  if (!window->data) {
    opened[opened_count++] = slot;
  }
  *window = (struct window){data, bytes};
  return data;
}

RARE static void close_window(int index) {
  struct window *window = &windows[opened[index]];
  munmap(window->data, window->bytes);
  *window = (struct window){0};
  opened[index] = opened[--opened_count];
}

void window_trim(void) {
  while (opened_count > WINDOWS_KEPT) {
    close_window(opened_count - 1);
  }
}

void window_close_all(void) {
  while (opened_count > 0) {
    close_window(opened_count - 1);
  }
}

void window_close_ended(void) {
  for (int index = opened_count - 1; index >= 0; index--) {
    if (atomic_load(&control.shared->ranks[opened[index]].state) != RANK_RUNNING) {
      close_window(index);
    }
  }
}
