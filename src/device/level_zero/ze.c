// Intel GPUs as a device, on Level Zero. It has memory and copies, and no kernels.
#include <pthread.h>

#include "base/library.h"
#include "device/accelerator.h"
#include "device/level_zero/api.h"
#include "device/streams.h"

#define LIST_LIMIT 64

static struct { ZE_FUNCTIONS(LIBRARY_POINTER) } ze;

#define LIBRARY_TABLE ze
static const struct library_symbol symbols[] = {ZE_FUNCTIONS(LIBRARY_SYMBOL){0}};

static struct library library = {
    .soname = "libze_loader.so.1", .variable = "DISTRUN_ZE_LIBRARY", .symbols = symbols};

static ze_device_handle_t gpus[LIST_LIMIT];
static ze_driver_handle_t gpu_drivers[LIST_LIMIT];
static ze_device_handle_t own_gpu;
static ze_context_handle_t context;

// Older drivers do not run a list's commands in order. So a stream has one copy under way at most,
// and each copy signals the stream's event.
struct stream {
  pthread_mutex_t lock;
  ze_command_list_handle_t list;
  ze_event_handle_t copied;
  uint64_t started, finished; // how many copies
};

// One of our events is a place in a stream.
struct event {
  struct stream *stream;
  uint64_t copies;
};

static bool check(ze_result_t result, const char *call, struct error *error) {
  return result == ZE_RESULT_SUCCESS ||
         error_set(error, "%s failed: Level Zero error %#x", call, result);
}
#define ZE(name, ...) check(ze.name(__VA_ARGS__), #name, error)

static bool is_installed(struct error *error) { return library_is_installed(&library, error); }

static bool add_gpus(ze_driver_handle_t driver, int *count, struct error *error) {
  ze_device_handle_t devices[LIST_LIMIT];
  uint32_t found = LIST_LIMIT;
  bool ok = ZE(zeDeviceGet, driver, &found, devices);
  for (uint32_t i = 0; ok && i < found && *count < LIST_LIMIT; i++) {
    struct ze_properties properties = {ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};
    ok = ZE(zeDeviceGetProperties, devices[i], &properties);
    if (properties.type == ZE_DEVICE_TYPE_GPU) {
      gpu_drivers[*count] = driver;
      gpus[(*count)++] = devices[i];
    }
  }
  return ok;
}

// The drivers themselves read ZE_AFFINITY_MASK. A loader that finds no driver reports
// ZE_RESULT_ERROR_UNINITIALIZED, which means no devices.
static bool count_devices(int *count, struct error *error) {
  *count = 0;
  if (!library_load(&library, error)) {
    return false;
  }
  ze_result_t result = ze.zeInit(ZE_INIT_FLAG_GPU_ONLY);
  ze_driver_handle_t drivers[LIST_LIMIT];
  uint32_t found = 0;
  bool ok = check(result, "zeInit", error) && ZE(zeDriverGet, &found, NULL);
  found = found < LIST_LIMIT ? found : LIST_LIMIT;
  ok = ok && ZE(zeDriverGet, &found, drivers);
  for (uint32_t i = 0; ok && i < found; i++) {
    ok = add_gpus(drivers[i], count, error);
  }
  return ok || result == ZE_RESULT_ERROR_UNINITIALIZED;
}

static bool describe(int index, struct device_description *description, struct error *error) {
  struct ze_properties properties = {ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES};
  struct ze_memory memories[LIST_LIMIT];
  uint32_t count = LIST_LIMIT;
  for (size_t i = 0; i < count; i++) {
    memories[i] = (struct ze_memory){ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES};
  }
  if (!ZE(zeDeviceGetProperties, gpus[index], &properties) ||
      !ZE(zeDeviceGetMemoryProperties, gpus[index], &count, memories)) {
    return false;
  }
  text_format(description->name, sizeof description->name, "%s", properties.name);
  device_set_uuid(description, "", properties.uuid);
  for (size_t i = 0; i < count; i++) {
    description->memory += memories[i].totalSize;
  }
  struct ze_pci pci = {ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES};
  if (ze.zeDevicePciGetPropertiesExt &&
      ze.zeDevicePciGetPropertiesExt(gpus[index], &pci) == ZE_RESULT_SUCCESS) {
    text_format(description->pci, sizeof description->pci, "%04x:%02x:%02x.%x", pci.address[0],
                pci.address[1], pci.address[2], pci.address[3]);
  }
  return true;
}

// Level Zero has no current device, so only the first thread has anything to do.
static bool enter(int index, struct error *error) {
  int count;
  if (context || !count_devices(&count, error)) {
    return context != NULL;
  }
  own_gpu = gpus[index];
  struct ze_context_description description = {ZE_STRUCTURE_TYPE_CONTEXT_DESC};
  return ZE(zeContextCreate, gpu_drivers[index], &description, &context);
}

static bool allocate_memory(void **data, size_t bytes, struct error *error) {
  struct ze_device_memory_description description = {ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
  return ZE(zeMemAllocDevice, context, &description, bytes, CACHE_LINE, own_gpu, data);
}

static void free_memory(void *data) { ze.zeMemFree(context, data); }

static bool allocate_pinned(void **host, size_t bytes, struct error *error) {
  struct ze_host_memory_description description = {ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
  return ZE(zeMemAllocHost, context, &description, bytes, CACHE_LINE, host);
}

static bool new_stream(void **made, struct error *error) {
  struct ze_queue_description queue = {ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                       .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
  struct ze_pool_description one_event = {ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
                                          .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE, .count = 1};
  struct ze_event_description event = {ZE_STRUCTURE_TYPE_EVENT_DESC,
                                       .signal = ZE_EVENT_SCOPE_FLAG_HOST};
  struct stream stream = {PTHREAD_MUTEX_INITIALIZER};
  ze_event_pool_handle_t pool;
  if (!ZE(zeCommandListCreateImmediate, context, own_gpu, &queue, &stream.list) ||
      !ZE(zeEventPoolCreate, context, &one_event, 1, &own_gpu, &pool) ||
      !ZE(zeEventCreate, pool, &event, &stream.copied)) {
    return false;
  }
  *made = memcpy(memory_zeroed(1, sizeof stream), &stream, sizeof stream);
  return true;
}

// Needs the stream's lock.
static bool update(struct stream *stream, struct error *error) {
  if (stream->finished == stream->started) {
    return true;
  }
  ze_result_t result = ze.zeEventQueryStatus(stream->copied);
  if (result != ZE_RESULT_SUCCESS) {
    return result == ZE_RESULT_NOT_READY || check(result, "zeEventQueryStatus", error);
  }
  stream->finished++;
  return ZE(zeEventHostReset, stream->copied);
}

static bool query_event(void *event, bool *has_happened, struct error *error) {
  const struct event *self = event;
  pthread_mutex_lock(&self->stream->lock);
  bool ok = update(self->stream, error);
  *has_happened = self->stream->finished >= self->copies;
  pthread_mutex_unlock(&self->stream->lock);
  return ok;
}

static bool new_event(void **event, bool is_timed, struct error *error) {
  *event = memory_zeroed(1, sizeof(struct event));
  return true;
}

static bool record_event(void *event, void *stream, struct error *error) {
  struct stream *self = stream;
  pthread_mutex_lock(&self->lock);
  *(struct event *)event = (struct event){self, self->started};
  pthread_mutex_unlock(&self->lock);
  return true;
}

static bool query_stream(void *stream, bool *is_idle, struct error *error) {
  struct event now;
  return record_event(&now, stream, error) && query_event(&now, is_idle, error);
}

static bool copy(void *target, const void *source, size_t bytes, enum direction direction,
                 void *stream, struct error *error) {
  struct stream *self = stream;
  bool ok = true;
  for (bool has_started = false; ok && !has_started;) { // Another thread may get in first.
    ok = streams_await(stream, error);
    pthread_mutex_lock(&self->lock);
    has_started = ok && self->finished == self->started;
    if (has_started) {
      ok = ZE(zeCommandListAppendMemoryCopy, self->list, target, source, bytes, self->copied, 0,
              NULL);
      self->started += ok;
    }
    pthread_mutex_unlock(&self->lock);
  }
  return ok;
}

static const struct accelerator accelerator = {
    .enter = enter,
    .allocate = allocate_memory,
    .free = free_memory,
    .allocate_pinned = allocate_pinned,
    .copy = copy,
    .new_stream = new_stream,
    .query_stream = query_stream,
    .new_event = new_event,
    .record_event = record_event,
    .query_event = query_event,
    .is_staged = true,
};

const struct device device_xpu = {
    .type = "xpu",
    .accelerator = &accelerator,
    .is_installed = is_installed,
    .count = count_devices,
    .describe = describe,
    ACCELERATOR_MEMORY,
    .compute = accelerator_compute_through_host,
};
