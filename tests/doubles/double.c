// What all doubles share: faults, device memory and streams. double.h explains them.
#include "double.h"

#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/thread.h"

_Noreturn void double_violation(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  (void)fputs("double: a caller rule is broken: ", stderr);
  (void)vfprintf(stderr, format, arguments);
  (void)fputc('\n', stderr);
  va_end(arguments);
  _exit(70);
}

void (*double_close_connections)(void);

// NOLINTNEXTLINE(misc-no-recursion): the fault "slow_death" is never "kill".
static void die(void) {
  int delay = double_fault("slow_death");
  if (delay > 0 && double_close_connections) {
    double_close_connections();
    usleep((useconds_t)delay * 1000);
  }
  kill(getpid(), SIGKILL);
}

// NOLINTNEXTLINE(misc-no-recursion): see `die`.
int double_fault(const char *name) {
  const char *faults = getenv("DOUBLE_FAULTS");
  const char *rank = getenv("RANK");
  size_t length = strlen(name);
  for (const char *at = faults; at && (at = strstr(at, name)); at += length) {
    const char *value = at + length + 1;
    if (at[length] != '=' || (at != faults && at[-1] != ' ')) {
      continue;
    }
    const char *only = value + strcspn(value, "@ ");
    if (*only == '@' && (!rank || strtol(only + 1, NULL, 10) != strtol(rank, NULL, 10))) {
      continue;
    }
    if (strncmp(value, "kill", 4) == 0) {
      die();
    }
    while (strncmp(value, "hang", 4) == 0) {
      pause();
    }
    return (int)strtol(value, NULL, 10);
  }
  return -1;
}

void double_pause(unsigned *polls) {
  if (++*polls < 50) {
    sched_yield();
  } else {
    usleep(100);
  }
}

static _Thread_local int current_device = -1;

int double_current_device(void) { return current_device; }
void double_set_current_device(int device) { current_device = device; }

// A block of device memory is a mapping of two halves. The caller gets an address in the first
// half, which cannot be read, so a host access crashes. The bytes are at the same offset in the
// second half.
struct block {
  LIST_ENTRY(block) all;
  char *address;
  size_t bytes, half;
};

static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, block) blocks;
static size_t used_bytes;

size_t double_bytes_free(void) { return DOUBLE_DEVICE_BYTES - used_bytes; }

void *double_allocate(size_t bytes) {
  pthread_mutex_lock(&memory_lock);
  size_t half = size_round_up(bytes, 64 * KIB);
  char *address = bytes <= double_bytes_free()
                      ? mmap(NULL, 2 * half, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                      : MAP_FAILED;
  if (address != MAP_FAILED) {
    RULE(mprotect(address + half, half, PROT_READ | PROT_WRITE) == 0, "mprotect failed");
    memset(address + half, 0xcd, size_min(bytes, MIB)); // a device does not clear memory
    struct block *block = memory_zeroed(1, sizeof *block);
    *block = (struct block){.address = address, .bytes = bytes, .half = half};
    LIST_INSERT_HEAD(&blocks, block, all);
    used_bytes += bytes;
  }
  pthread_mutex_unlock(&memory_lock);
  return address == MAP_FAILED ? NULL : address;
}

static struct block *find_block(const char *pointer, size_t bytes, const char *what) {
  struct block *block = LIST_FIRST(&blocks);
  while (block && (pointer < block->address || pointer + bytes > block->address + block->bytes)) {
    block = LIST_NEXT(block, all);
  }
  RULE(block, "%s is not %zu bytes of device memory", what, bytes);
  return block;
}

void double_free(void *pointer) {
  pthread_mutex_lock(&memory_lock);
  struct block *block = find_block(pointer, 1, "what is freed");
  LIST_REMOVE(block, all);
  used_bytes -= block->bytes;
  munmap(block->address, 2 * block->half);
  free(block);
  pthread_mutex_unlock(&memory_lock);
}

void *double_device_pointer(const void *pointer, size_t bytes, const char *what) {
  pthread_mutex_lock(&memory_lock);
  size_t half = bytes ? find_block(pointer, bytes, what)->half : 0;
  pthread_mutex_unlock(&memory_lock);
  return bytes ? (char *)pointer + half : NULL;
}

struct task {
  STAILQ_ENTRY(task) next;
  void (*body)(void *);
  max_align_t argument[];
};

struct double_stream {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  STAILQ_HEAD(, task) tasks;
  size_t enqueued, finished;
};

static void *serve(void *argument) {
  struct double_stream *stream = argument;
  pthread_mutex_lock(&stream->lock);
  for (;;) {
    struct task *task = STAILQ_FIRST(&stream->tasks);
    if (!task) {
      pthread_cond_wait(&stream->changed, &stream->lock);
      continue;
    }
    pthread_mutex_unlock(&stream->lock);
    task->body(task->argument);
    pthread_mutex_lock(&stream->lock);
    STAILQ_REMOVE_HEAD(&stream->tasks, next);
    free(task);
    stream->finished++;
    pthread_cond_broadcast(&stream->changed);
  }
  return NULL;
}

struct double_stream *double_new_stream(void) {
  struct double_stream *stream = memory_zeroed(1, sizeof *stream);
  pthread_mutex_init(&stream->lock, NULL);
  pthread_cond_init(&stream->changed, NULL);
  STAILQ_INIT(&stream->tasks);
  RULE(thread_start(serve, stream, &(struct error){0}), "no thread for a stream");
  return stream;
}

size_t double_enqueue(struct double_stream *stream, void (*body)(void *), const void *argument,
                      size_t bytes) {
  RULE(stream, "the default stream is used");
  struct task *task = memory_zeroed(1, sizeof *task + bytes);
  task->body = body;
  memcpy(task->argument, argument, bytes);
  pthread_mutex_lock(&stream->lock);
  STAILQ_INSERT_TAIL(&stream->tasks, task, next);
  size_t number = ++stream->enqueued;
  pthread_cond_broadcast(&stream->changed);
  pthread_mutex_unlock(&stream->lock);
  return number;
}

size_t double_enqueued(struct double_stream *stream) {
  pthread_mutex_lock(&stream->lock);
  size_t enqueued = stream->enqueued;
  pthread_mutex_unlock(&stream->lock);
  return enqueued;
}

bool double_has_run(struct double_stream *stream, size_t number) {
  pthread_mutex_lock(&stream->lock);
  bool has_run = stream->finished >= number;
  pthread_mutex_unlock(&stream->lock);
  if (!has_run) { // the "device" needs the core that its caller is polling on
    sched_yield();
  }
  return has_run;
}

void double_wait(struct double_stream *stream, size_t number) {
  pthread_mutex_lock(&stream->lock);
  while (stream->finished < number) {
    pthread_cond_wait(&stream->changed, &stream->lock);
  }
  pthread_mutex_unlock(&stream->lock);
}
