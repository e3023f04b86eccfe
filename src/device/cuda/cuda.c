// NVIDIA GPUs as a device: discovery, memory, copies and streams.
#include "device/cuda/compute.h"
#include "device/cuda/driver.h"
#include "device/pool.h"

// Copies between host and device pass through two pinned buffers of this size in turn, so that the
// device moves one while we fill or empty the other.
#define STAGING_BYTES (2 * MIB)

static struct {
  char *data;
  CUevent idle; // recorded after the latest copy that uses it
} stages[2];
static size_t next_stage;

static bool cuda_is_installed(struct problem *problem) {
  return library_load(&driver_library, problem) || driver_library.state != LIBRARY_ABSENT;
}

static bool cuda_describe(int index, struct device_description *description,
                          struct problem *problem) {
  *description = (struct device_description){.uuid = "GPU"};
  CUdevice device;
  CUuuid uuid;
  if (!DRIVER(problem, cuDeviceGet, &device, index) ||
      !DRIVER(problem, cuDeviceGetName, description->name, sizeof description->name, device) ||
      !DRIVER(problem, cuDeviceGetPCIBusId, description->pci, sizeof description->pci, device) ||
      !DRIVER(problem, cuDeviceTotalMem_v2, &description->memory, device) ||
      !DRIVER(problem, cuDeviceGetUuid_v2, &uuid, device)) {
    return false;
  }
  for (size_t i = 0, at = strlen(description->uuid); i < sizeof uuid.bytes; i++) {
    bool starts_part = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
    at += text_format(description->uuid + at, sizeof description->uuid - at, "%s%02x",
                      starts_part ? "-" : "", (unsigned char)uuid.bytes[i]);
  }
  return true;
}

static bool acquire(char **data, size_t bytes, struct problem *problem) {
  if (!driver_enter(problem)) {
    return false;
  }
  CUdeviceptr address = 0;
  CUresult result = driver.cuMemAlloc_v2(&address, bytes);
  memcpy(data, &address, sizeof *data);
  size_t left;
  size_t total;
  if (result == CUDA_ERROR_OUT_OF_MEMORY && driver.cuMemGetInfo_v2(&left, &total) == CUDA_SUCCESS) {
    return problem_set(problem, "only %s of its %s is free", text_size((double)left).text,
                       text_size((double)total).text);
  }
  return driver_check(result, "cuMemAlloc", problem);
}

static void give_back(char *data) {
  // Work on our stream may still use it, and freeing need not wait for a non-blocking stream.
  if (driver_enter(&(struct problem){0}) &&
      driver.cuStreamSynchronize(driver.stream) == CUDA_SUCCESS) {
    driver.cuMemFree_v2(driver_address(data));
  }
}

static struct pool pool = {acquire, give_back, PTHREAD_MUTEX_INITIALIZER};

static bool cuda_allocate(struct allocation *allocation, size_t bytes, struct problem *problem) {
  return pool_allocate(&pool, allocation, bytes, problem);
}

static void cuda_release(const struct allocation *allocation) { pool_release(&pool, allocation); }

static void cuda_empty_cache(void) { pool_empty(&pool); }

static bool prepare_stages(struct problem *problem) {
  bool ready = driver_enter(problem);
  for (size_t i = 0; ready && i < LENGTH(stages); i++) {
    ready = stages[i].data ||
            (DRIVER(problem, cuEventCreate, &stages[i].idle, CU_EVENT_DISABLE_TIMING) &&
             DRIVER(problem, cuMemHostAlloc, (void **)&stages[i].data, STAGING_BYTES, 0));
  }
  return ready;
}

static bool cuda_upload(void *target, const void *host, size_t bytes, struct problem *problem) {
  bool going = prepare_stages(problem);
  for (size_t done = 0; going && done < bytes; done += STAGING_BYTES) {
    size_t step = size_min(STAGING_BYTES, bytes - done);
    size_t stage = next_stage++ % 2;
    going =
        DRIVER(problem, cuEventSynchronize, stages[stage].idle) &&
        DRIVER(problem, cuMemcpyHtoDAsync_v2, driver_address(target) + done,
               memcpy(stages[stage].data, (const char *)host + done, step), step, driver.stream) &&
        DRIVER(problem, cuEventRecord, stages[stage].idle, driver.stream);
  }
  return going;
}

// Each round asks for one step, and collects the step before it.
static bool cuda_download(void *host, const void *source, size_t bytes, struct problem *problem) {
  bool going = prepare_stages(problem);
  for (size_t asked = 0; going && asked < bytes + STAGING_BYTES; asked += STAGING_BYTES) {
    size_t stage = asked / STAGING_BYTES % 2;
    going = asked >= bytes || (DRIVER(problem, cuMemcpyDtoHAsync_v2, stages[stage].data,
                                      driver_address(source) + asked,
                                      size_min(STAGING_BYTES, bytes - asked), driver.stream) &&
                               DRIVER(problem, cuEventRecord, stages[stage].idle, driver.stream));
    if (going && asked > 0 && (going = DRIVER(problem, cuEventSynchronize, stages[!stage].idle))) {
      size_t done = asked - STAGING_BYTES;
      memcpy((char *)host + done, stages[!stage].data, size_min(STAGING_BYTES, bytes - done));
    }
  }
  return going;
}

static bool cuda_copy(void *target, const void *source, size_t bytes, struct problem *problem) {
  return bytes == 0 ||
         (driver_enter(problem) && DRIVER(problem, cuMemcpyDtoDAsync_v2, driver_address(target),
                                          driver_address(source), bytes, driver.stream));
}

static bool cuda_stream(void **stream, struct problem *problem) {
  bool entered = driver_enter(problem);
  *stream = driver.stream;
  return entered;
}

static bool cuda_synchronize(struct problem *problem) {
  return driver_enter(problem) && DRIVER(problem, cuStreamSynchronize, driver.stream);
}

static bool cuda_begin_collective(void **stream, struct problem *problem) {
  static CUevent inputs_ready;
  if (!driver_enter(problem)) {
    return false;
  }
  *stream = driver.collective_stream;
  // Asking is cheaper than an event, and the stream is usually idle in a loop of collectives.
  return driver.cuStreamQuery(driver.stream) == CUDA_SUCCESS ||
         ((inputs_ready ||
           DRIVER(problem, cuEventCreate, &inputs_ready, CU_EVENT_DISABLE_TIMING)) &&
          DRIVER(problem, cuEventRecord, inputs_ready, driver.stream) &&
          DRIVER(problem, cuStreamWaitEvent, driver.collective_stream, inputs_ready, 0));
}

static bool cuda_poll_collective(bool *done, struct problem *problem) {
  if (!driver_enter(problem)) {
    return false;
  }
  CUresult result = driver.cuStreamQuery(driver.collective_stream);
  *done = result == CUDA_SUCCESS;
  return result == CUDA_ERROR_NOT_READY || driver_check(result, "cuStreamQuery", problem);
}

static CUevent timer_events[2];

static bool cuda_mark_timer(bool is_end, struct problem *problem) {
  return (timer_events[is_end] || DRIVER(problem, cuEventCreate, &timer_events[is_end], 0)) &&
         DRIVER(problem, cuEventRecord, timer_events[is_end], driver.collective_stream);
}

static bool cuda_read_timer(double *seconds, struct problem *problem) {
  float milliseconds = 0;
  bool read = DRIVER(problem, cuEventElapsedTime, &milliseconds, timer_events[0], timer_events[1]);
  *seconds = (double)milliseconds / 1e3;
  return read;
}

static const struct accelerator accelerator = {
    .is_installed = cuda_is_installed,
    .select = driver_select,
    .enter = driver_enter,
    .empty_cache = cuda_empty_cache,
    .has_kernels = cuda_has_kernels,
    .stream = cuda_stream,
    .synchronize = cuda_synchronize,
    .begin_collective = cuda_begin_collective,
    .poll_collective = cuda_poll_collective,
    .mark_timer = cuda_mark_timer,
    .read_timer = cuda_read_timer,
    .staging_bytes = STAGING_BYTES,
};

const struct device device_cuda = {
    .type = "cuda",
    .accelerator = &accelerator,
    .count = driver_count,
    .describe = cuda_describe,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .upload = cuda_upload,
    .download = cuda_download,
    .copy = cuda_copy,
    .copy_rows = cuda_copy_rows,
    .compute = cuda_compute,
};
