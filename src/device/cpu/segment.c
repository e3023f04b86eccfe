// Mapped ranges of this process's heap file. A memfd leaves no file behind and is not bound by the
// size of /dev/shm, but nothing refuses its growth either, so the limits are checked here.
#include "device/cpu/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/resources.h"

#ifndef MADV_POPULATE_WRITE // The headers of glibc 2.28 are older than this advice.
#define MADV_POPULATE_WRITE 23
#endif

#define GRANULE (64 * KIB) // a whole number of pages everywhere
// Other ranks allocate at the same time, so the headroom is read again after each such step.
#define COMMIT_STEP (16 * MIB)
// Memory that is left free for the interpreter, and for what other ranks are committing right now.
#define RESERVE (32 * MIB)

TAILQ_HEAD(segments, segment);
static struct segments mapped = TAILQ_HEAD_INITIALIZER(mapped);
static struct segments cached = TAILQ_HEAD_INITIALIZER(cached); // the newest first
static size_t cached_bytes;
static int descriptor = -1;
static size_t file_bytes;

int segment_descriptor(void) { return descriptor; }

RARE static void destroy(struct segment *segment) {
  munmap(segment->data, segment->bytes);
  (void)fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)segment->offset,
                  (off_t)segment->bytes);
  TAILQ_REMOVE(&mapped, segment, by_offset);
  free(segment);
}

static void uncache(struct segment *segment) {
  TAILQ_REMOVE(&cached, segment, by_age);
  cached_bytes -= segment->bytes;
}

static void trim_cache(size_t most) {
  struct segment *oldest = TAILQ_LAST(&cached, segments);
  while (oldest && cached_bytes > most) {
    struct segment *newer = TAILQ_PREV(oldest, segments, by_age);
    uncache(oldest);
    destroy(oldest);
    oldest = newer;
  }
}

static bool check_headroom(size_t needed, size_t taken, struct error *error) {
  struct headroom headroom = resources_memory_headroom();
  size_t usable = headroom.bytes - size_min(headroom.bytes, size_min(RESERVE, needed + taken));
  return needed <= usable || error_set(error, "only %s of memory is left %s",
                                       text_size((double)(usable + taken)).text, headroom.limit);
}

static bool grow_file(size_t bytes, struct error *error) {
  if (descriptor < 0 && (descriptor = memfd_create("distrun-tensors", MFD_CLOEXEC)) < 0) {
    return error_set(error, "memfd_create failed: %s", strerror(errno));
  }
  if (bytes <= file_bytes) {
    return true;
  }
  if (bytes > resources_limit(RLIMIT_FSIZE)) {
    return error_set(error, "tensors count against the file size limit (ulimit -f) of %s",
                     text_size((double)resources_limit(RLIMIT_FSIZE)).text);
  }
  if (ftruncate(descriptor, (off_t)bytes) < 0) {
    return error_set(error, "growing the tensor heap failed: %s", strerror(errno));
  }
  file_bytes = bytes;
  return true;
}

static bool commit_pages(const struct segment *segment, struct error *error) {
  for (size_t done = 0; done < segment->bytes; done += COMMIT_STEP) {
    size_t step = size_min(COMMIT_STEP, segment->bytes - done);
    if (done > 0 && !check_headroom(segment->bytes - done, done, error)) {
      return false;
    }
    while (fallocate(descriptor, 0, (off_t)(segment->offset + done), (off_t)step) < 0) {
      if (errno == ENOSYS || errno == EOPNOTSUPP) { // Pages are then found at their first use.
        break;
      }
      if (errno != EINTR) {
        return error_set(error, "the kernel refused the memory: %s", strerror(errno));
      }
    }
    (void)madvise(segment->data + done, step, MADV_POPULATE_WRITE); // only saves page faults
  }
  return true;
}

RARE static struct segment *create(size_t bytes, bool commit, struct error *error) {
  // Taking the first gap that fits keeps the file short, and so also the peers' windows on it.
  uint64_t offset = 0;
  struct segment *after = TAILQ_FIRST(&mapped);
  for (; after && after->offset - offset < bytes; after = TAILQ_NEXT(after, by_offset)) {
    offset = after->offset + after->bytes;
  }
  if (!check_headroom(bytes, 0, error) || !grow_file(offset + bytes, error)) {
    return NULL;
  }
  char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, (off_t)offset);
  if (data == MAP_FAILED) {
    error_set(error, "mapping it failed: %s (see ulimit -v and vm.max_map_count)", strerror(errno));
    return NULL;
  }
  (void)madvise(data, bytes, MADV_DONTDUMP);
  (void)madvise(data, bytes, MADV_DONTFORK);
  struct segment *segment = memory_zeroed(1, sizeof *segment);
  *segment = (struct segment){.data = data, .bytes = bytes, .offset = offset};
  if (after) {
    TAILQ_INSERT_BEFORE(after, segment, by_offset);
  } else {
    TAILQ_INSERT_TAIL(&mapped, segment, by_offset);
  }
  if (commit && !commit_pages(segment, error)) {
    destroy(segment);
    return NULL;
  }
  return segment;
}

struct segment *segment_acquire(size_t bytes, bool commit, struct error *error) {
  bytes = size_round_up(bytes, GRANULE);
  struct segment *segment;
  TAILQ_FOREACH (segment, &cached, by_age) {
    if (segment->bytes >= bytes && segment->bytes - bytes <= bytes / 4) {
      uncache(segment);
      return segment;
    }
  }
  segment = create(bytes, commit, error);
  if (!segment && cached_bytes > 0) {
    trim_cache(0);
    segment = create(bytes, commit, error);
  }
  return segment;
}

void segment_release(struct segment *segment) {
  if (segment->bytes > SEGMENT_CACHE_BYTES) {
    destroy(segment);
    return;
  }
  TAILQ_INSERT_HEAD(&cached, segment, by_age);
  cached_bytes += segment->bytes;
  trim_cache(SEGMENT_CACHE_BYTES);
}
