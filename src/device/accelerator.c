// The part of using this rank's accelerator that is the same for all vendors.
#include "device/accelerator.h"

#include <stdlib.h>
#include <string.h>

#include "device/pool.h"
#include "device/streams.h"

#define STAGE ACCELERATOR_STAGING_BYTES
#define HOST_STEP_ELEMENTS (256 * KIB)

static const struct device *selected;
static const struct accelerator *vendor;
static int selected_index;
static void *main_stream;

static void (*warn_of_missing_kernels)(const struct error *reason);

void accelerator_note_missing_kernels(const struct error *reason) {
  warn_of_missing_kernels(reason);
}

void accelerator_select(const struct device *device, int index,
                        void (*warn)(const struct error *reason)) {
  warn_of_missing_kernels = warn;
  selected = device;
  vendor = device->accelerator;
  selected_index = index;
  // No other thread of ours reads the environment yet. This variable would give every NCCL
  // communicator the same address.
  unsetenv("NCCL_COMM_ID");
  // With this, NCCL starts the kernels of all its communicators in the order of our calls.
  setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
}

const struct device *accelerator_device(void) { return selected; }

bool accelerator_enter(struct error *error) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static _Thread_local bool entered;
  if (!entered) {
    pthread_mutex_lock(&lock);
    entered = vendor->enter(selected_index, error) &&
              (main_stream || vendor->new_stream(&main_stream, error));
    pthread_mutex_unlock(&lock);
  }
  return entered;
}

void *accelerator_stream(void) { return main_stream; }

bool accelerator_synchronize(struct error *error) {
  return accelerator_enter(error) && streams_await(main_stream, error);
}

static bool allocate_memory(char **data, size_t bytes, struct error *error) {
  return accelerator_enter(error) && vendor->allocate((void **)data, bytes, error);
}

// Work on the main stream may still use the memory, and a vendor's free need not wait for a
// non-blocking stream. So we wait first.
static void free_memory(char *data) {
  if (accelerator_synchronize(&(struct error){0})) {
    vendor->free(data);
  }
}

static struct pool pool = {allocate_memory, free_memory, PTHREAD_MUTEX_INITIALIZER};

bool accelerator_allocate(struct allocation *allocation, size_t bytes, struct error *error) {
  return pool_allocate(&pool, allocation, bytes, error);
}

void accelerator_release(const struct allocation *allocation) { pool_release(&pool, allocation); }

void accelerator_empty_cache(void) { pool_empty(&pool); }

bool accelerator_report_full(size_t left, size_t total, struct error *error) {
  return error_set(error, "only %s of its %s is free", text_size((double)left).text,
                   text_size((double)total).text);
}

static pthread_mutex_t staging_lock = PTHREAD_MUTEX_INITIALIZER;
static struct stage {
  void *data;
  void *idle; // an event, recorded after the latest copy that uses it
} stages[2];

static bool await_stage(struct stage *stage, struct error *error) {
  return (stage->data || vendor->allocate_pinned(&stage->data, STAGE, error)) &&
         (!stage->idle || streams_await_event(stage->idle, error));
}

bool accelerator_upload(void *target, const void *host, size_t bytes, struct error *error) {
  static size_t uploads;
  bool ok = accelerator_enter(error);
  pthread_mutex_lock(&staging_lock);
  for (size_t done = 0; ok && done < bytes; done += STAGE) {
    size_t step = size_min(STAGE, bytes - done);
    struct stage *stage = &stages[uploads++ % 2];
    ok = await_stage(stage, error) &&
         vendor->copy((char *)target + done, memcpy(stage->data, (const char *)host + done, step),
                      step, DIRECTION_TO_DEVICE, main_stream, error) &&
         streams_record(&stage->idle, main_stream, error);
  }
  pthread_mutex_unlock(&staging_lock);
  return ok;
}

// Each round starts the copy of one step into a staging buffer, and empties the other staging
// buffer, which holds the step before.
bool accelerator_download(void *host, const void *source, size_t bytes, struct error *error) {
  bool ok = accelerator_enter(error);
  pthread_mutex_lock(&staging_lock);
  for (size_t asked = 0; ok && asked < bytes + STAGE; asked += STAGE) {
    struct stage *next = &stages[asked / STAGE % 2];
    struct stage *last = &stages[~(asked / STAGE) % 2];
    if (asked < bytes) {
      ok = (next->data || await_stage(next, error)) &&
           vendor->copy(next->data, (const char *)source + asked, size_min(STAGE, bytes - asked),
                        DIRECTION_TO_HOST, main_stream, error) &&
           streams_record(&next->idle, main_stream, error);
    }
    if (ok && asked > 0) {
      ok = await_stage(last, error);
      size_t done = asked - STAGE;
      if (ok) {
        memcpy((char *)host + done, last->data, size_min(STAGE, bytes - done));
      }
    }
  }
  pthread_mutex_unlock(&staging_lock);
  return ok;
}

bool accelerator_copy(void *target, const void *source, size_t bytes, struct error *error) {
  return bytes == 0 ||
         (accelerator_enter(error) &&
          vendor->copy(target, source, bytes, DIRECTION_ON_DEVICE, main_stream, error));
}

bool accelerator_compute_through_host(const struct computation *job, struct scalar *result,
                                      struct error *error) {
  size_t room = size_min(job->count, HOST_STEP_ELEMENTS);
  uint64_t *host = memory_zeroed(2 * room, sizeof *host);
  bool gives_result = computation_gives_result(job);
  size_t size = dtype_size(job->dtype);
  size_t source_size = dtype_size(job->source_dtype);
  bool ok = true;
  for (size_t done = 0; ok && done < job->count; done += room) {
    struct computation step = *job;
    step.target = host;
    step.source = job->source ? host + room : NULL;
    step.count = size_min(room, job->count - done);
    step.first += done;
    char *target = (char *)job->target + done * size;
    struct scalar part = {0};
    ok = (!job->source ||
          accelerator_download(host + room, (const char *)job->source + done * source_size,
                               step.count * source_size, error)) &&
         (!(gives_result || job->kind == COMPUTE_COMBINE || job->kind == COMPUTE_APPLY) ||
          accelerator_download(host, target, step.count * size, error)) &&
         device_cpu.compute(&step, &part, error) &&
         (gives_result || accelerator_upload(target, host, step.count * size, error));
    if (gives_result) {
      *result = done == 0 ? part : computation_merge(job, *result, part);
    }
  }
  free(host);
  return ok;
}
