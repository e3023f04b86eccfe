// A double of the CUDA driver. It runs the source of our kernels on its stream threads.
// The fault "slow_stream=N" holds every copy and kernel back by N microseconds.
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "device/cuda/api.h"
#include "double.h"

static _Thread_local size_t thread_index, thread_count;
#define KERNEL static
#define THREAD_INDEX thread_index
#define THREAD_COUNT thread_count
#include "device/cuda/kernels.h"

#define X(name, parameters) CUresult name parameters;
CUDA_FUNCTIONS(X)
#undef X

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, NOT_FOUND = 500, MOST_DEVICES = 64 };

static pid_t initialised_in;
static int visible[MOST_DEVICES], visible_count;
static char contexts[MOST_DEVICES];
static struct range { char *begin, *end; } pinned[8];

struct CUevent_st {
  struct double_stream *stream;
  size_t number;
  bool is_timed;
  uint64_t time;
};

#define STARTED()                                                                                  \
  MAY_FAIL();                                                                                      \
  RULE(initialised_in == getpid(), "%s before cuInit in this process", __func__)
#define IN_CONTEXT()                                                                               \
  STARTED();                                                                                       \
  RULE(double_current_device() >= 0, "%s on a thread with no current context", __func__)

static void *pointer_of(CUdeviceptr address) {
  void *pointer;
  memcpy(&pointer, &address, sizeof pointer);
  return pointer;
}

// Device N has the UUID GPU-NNNNNNNN-..., in which each byte is N + 16.
static int find_device(const char *entry, size_t length, int physical) {
  int found = -1;
  if (strncmp(entry, "GPU-", 4) != 0) {
    char *end;
    long index = strtol(entry, &end, 10);
    return end == entry || index >= physical ? -1 : (int)index;
  }
  for (int device = 0; device < physical; device++) {
    char start[16];
    text_format(start, sizeof start, "GPU-%08x", (unsigned)(device + 16) * 0x01010101U);
    if (strncmp(entry, start, size_min(length, strlen(start))) == 0) {
      found = found == -1 ? device : -2;
    }
  }
  return found;
}

CUresult cuInit(unsigned flags) {
  MAY_FAIL();
  RULE(!initialised_in || initialised_in == getpid(), "cuInit after a fork");
  if (!initialised_in) {
    const char *devices = getenv("DOUBLE_DEVICES");
    int physical = devices ? (int)strtol(devices, NULL, 10) : 1;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int device = 0; visible_count < physical; visible_count++) {
      size_t length = list ? strcspn(list, ",") : 0;
      device = list ? find_device(list, length, physical) : visible_count;
      if (device < 0) { // the list ends at its first bad entry
        break;
      }
      visible[visible_count] = device;
      list = list ? list + length + (list[length] == ',') : NULL;
    }
    initialised_in = getpid();
  }
  return visible_count > 0 ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = "an error of the double";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
  STARTED();
  *count = visible_count;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  STARTED();
  *device = ordinal;
  return ordinal >= 0 && ordinal < visible_count ? CUDA_SUCCESS : INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice device) {
  STARTED();
  text_format(name, (size_t)capacity, "Double %d", visible[device]);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *address, int capacity, CUdevice device) {
  STARTED();
  text_format(address, (size_t)capacity, "0000:%02X:00.0", visible[device] + 0xa0);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
  STARTED();
  *bytes = DOUBLE_DEVICE_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  STARTED();
  memset(uuid, visible[device] + 16, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  STARTED();
  *context = (CUcontext)&contexts[visible[device]];
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  STARTED();
  double_set_current_device(context ? (int)((char *)context - contexts) : -1);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
  IN_CONTEXT();
  RULE(bytes > 0, "cuMemAlloc of nothing");
  *address = (uintptr_t)double_allocate(bytes);
  return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  IN_CONTEXT();
  double_free(pointer_of(address));
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *left, size_t *total) {
  IN_CONTEXT();
  *left = double_bytes_free();
  *total = DOUBLE_DEVICE_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
  IN_CONTEXT();
  for (size_t i = 0; i < LENGTH(pinned); i++) {
    if (!pinned[i].begin) {
      *memory = pinned[i].begin = memory_zeroed(1, bytes);
      pinned[i].end = pinned[i].begin + bytes;
      return CUDA_SUCCESS;
    }
  }
  return CUDA_ERROR_OUT_OF_MEMORY;
}

static void *reach_pinned(const void *memory, size_t bytes) {
  size_t i = 0;
  while (i < LENGTH(pinned) &&
         ((const char *)memory < pinned[i].begin || (const char *)memory + bytes > pinned[i].end)) {
    i++;
  }
  RULE(i < LENGTH(pinned), "an async copy uses host memory that is not pinned");
  return (void *)memory;
}

static void hold_back(void) {
  int delay = double_fault("slow_stream");
  if (delay > 0) {
    usleep((useconds_t)delay);
  }
}

struct copy {
  char *to;
  const char *from;
  size_t bytes;
};

static void run_copy(void *argument) {
  const struct copy *copy = argument;
  hold_back();
  memcpy(copy->to, copy->from, copy->bytes);
}

static CUresult enqueue_copy(struct copy copy, CUstream stream) {
  RULE(copy.to >= copy.from + copy.bytes || copy.from >= copy.to + copy.bytes, "a copy overlaps");
  double_enqueue((void *)stream, run_copy, &copy, sizeof copy);
  return CUDA_SUCCESS;
}

#define ON_DEVICE(address) double_reach(pointer_of(address), bytes, __func__)

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  IN_CONTEXT();
  return enqueue_copy((struct copy){ON_DEVICE(to), reach_pinned(from, bytes), bytes}, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT();
  return enqueue_copy((struct copy){reach_pinned(to, bytes), ON_DEVICE(from), bytes}, stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT();
  return enqueue_copy((struct copy){ON_DEVICE(to), ON_DEVICE(from), bytes}, stream);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT();
  *stream = (CUstream)double_new_stream();
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  IN_CONTEXT();
  return double_has_run((void *)stream, double_enqueued((void *)stream)) ? CUDA_SUCCESS
                                                                         : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT();
  double_wait((void *)stream, double_enqueued((void *)stream));
  return CUDA_SUCCESS;
}

static void wait_for_event(void *argument) {
  const struct CUevent_st *event = argument;
  if (event->stream) {
    double_wait(event->stream, event->number);
  }
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  IN_CONTEXT();
  double_enqueue((void *)stream, wait_for_event, event, sizeof *event);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT();
  *event = memory_zeroed(1, sizeof **event);
  (*event)->is_timed = !(flags & CU_EVENT_DISABLE_TIMING);
  return CUDA_SUCCESS;
}

static void note_time(void *argument) { (*(CUevent *)argument)->time = clock_now(); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT();
  event->stream = (void *)stream;
  event->number = event->is_timed
                      ? double_enqueue(event->stream, note_time, &event, sizeof(CUevent))
                      : double_enqueued(event->stream);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  IN_CONTEXT();
  RULE(start && end && start->is_timed && end->is_timed && start->stream && end->stream,
       "cuEventElapsedTime of events that were not recorded with timing");
  if (!double_has_run(start->stream, start->number) || !double_has_run(end->stream, end->number)) {
    return CUDA_ERROR_NOT_READY;
  }
  *milliseconds = (float)(end->time - start->time) / 1e6F;
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  IN_CONTEXT();
  wait_for_event(event);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *ptx) {
  IN_CONTEXT();
  *module = (CUmodule)ptx;
  return CUDA_SUCCESS;
}

// A function is the place of its name in the PTX.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT();
  char entry[64];
  text_format(entry, sizeof entry, ".entry %s(", name);
  *function = (CUfunction)strstr((const char *)module, entry);
  return *function ? CUDA_SUCCESS : NOT_FOUND;
}

struct launch {
  struct computation job;
  struct scalar *partials; // NULL for the kernel that has none
  size_t threads;
  struct rows rows; // these two for the kernel that copies
  size_t unit;
};

static void run_kernel(void *argument) {
  const struct launch *launch = argument;
  hold_back();
  thread_count = launch->threads;
  for (thread_index = 0; thread_index < thread_count; thread_index++) {
    launch->unit       ? distrun_copy_rows(launch->rows, launch->unit)
    : launch->partials ? distrun_fold(launch->job, launch->partials)
                       : distrun_map(launch->job);
  }
}

static void reach_rows(struct launch *launch, void **parameters) {
  struct rows *rows = memcpy(&launch->rows, parameters[0], sizeof *rows);
  size_t last = rows->count - 1;
  rows->target = double_reach(rows->target, last * rows->target_pitch + rows->width, "the rows");
  rows->source = double_reach(rows->source, last * rows->source_pitch + rows->width, "the rows");
  launch->unit = *(size_t *)parameters[1];
}

static void reach_computation(struct launch *launch, const char *entry, void **parameters) {
  struct computation *job = memcpy(&launch->job, parameters[0], sizeof *job);
  job->target = double_reach(job->target, job->count * dtype_size(job->dtype), "a kernel's target");
  if (job->source) {
    job->source =
        double_reach(job->source, job->count * dtype_size(job->source_dtype), "a kernel's source");
  }
  if (strncmp(entry, ".entry distrun_fold(", 20) == 0) {
    size_t bytes = size_min(launch->threads, job->count) * sizeof *launch->partials;
    launch->partials = double_reach(*(void **)parameters[1], bytes, "a kernel's results");
  }
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra) {
  IN_CONTEXT();
  if (grid_x == 0 || block_x == 0 || block_x > 1024 || grid_y * grid_z * block_y * block_z != 1) {
    return INVALID_VALUE;
  }
  struct launch launch = {.threads = (size_t)grid_x * block_x};
  if (strncmp((const char *)function, ".entry distrun_copy_rows(", 25) == 0) {
    reach_rows(&launch, parameters);
  } else {
    reach_computation(&launch, (const char *)function, parameters);
  }
  double_enqueue((void *)stream, run_kernel, &launch, sizeof launch);
  return CUDA_SUCCESS;
}
