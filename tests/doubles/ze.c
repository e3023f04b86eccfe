// A double of Level Zero's loader. Its first driver has one device that is not a GPU, and its
// second driver has the GPUs. It lets no two commands of a list be under way, since they may run in
// any order.
#include <stdlib.h>

#include "device/level_zero/api.h"
#include "runtime.h"

#define X(result, name, parameters, optional) result name parameters;
ZE_FUNCTIONS(X)
#undef X

static struct ze_driver { char unused; } drivers[2];
static struct ze_device { int number; } gpus[RUNTIME_DEVICE_LIMIT], other = {-1};

// Level Zero's convention for lists: with a count of 0, a call reports how many items there are,
// and otherwise it fills in at most that many. Returns how many to fill in.
static uint32_t fit(uint32_t *count, uint32_t there_are, const void *list) {
  *count = *count == 0 || *count > there_are ? there_are : *count;
  return list ? *count : 0;
}

ze_result_t zeInit(uint32_t flags) {
  MAY_FAIL();
  if (runtime_init("ZE")) {
    runtime_filter(getenv("ZE_AFFINITY_MASK"));
  }
  return runtime_visible.count > 0 ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNINITIALIZED;
}

ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *list) {
  STARTED();
  for (uint32_t i = 0; i < fit(count, LENGTH(drivers), list); i++) {
    list[i] = &drivers[i];
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGet(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *list) {
  STARTED();
  for (uint32_t i = 0;
       i < fit(count, driver == drivers ? 1 : (uint32_t)runtime_visible.count, list); i++) {
    gpus[i].number = runtime_visible.physical[i];
    list[i] = driver == drivers ? &other : &gpus[i];
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetProperties(ze_device_handle_t device, ze_device_properties_t *properties) {
  STARTED();
  RULE(properties->stype == 3 && !properties->pNext, "properties of the wrong type");
  properties->type = device == &other ? 5 : 1;
  memset(properties->uuid, device->number + 16, sizeof properties->uuid);
  text_format(properties->name, sizeof properties->name, "Level Zero double %d", device->number);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDeviceGetMemoryProperties(ze_device_handle_t device, uint32_t *count,
                                        ze_device_memory_properties_t *list) {
  STARTED();
  for (uint32_t i = 0; i < fit(count, 2, list); i++) {
    RULE(list[i].stype == 7 && !list[i].pNext, "properties of the wrong type");
    list[i].totalSize = DOUBLE_DEVICE_BYTES / 2;
  }
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeDevicePciGetPropertiesExt(ze_device_handle_t device, ze_pci_ext_properties_t *pci) {
  STARTED();
  *pci = (struct ze_pci){.address = {0, (uint32_t)device->number + 0x30, 0, 0}};
  return ZE_RESULT_SUCCESS;
}

enum { OUT_OF_DEVICE_MEMORY = 0x70000003 };

static struct ze_context { char unused; } context;
static struct ze_event_pool { char unused; } pool;

struct ze_event {
  struct double_stream *stream; // NULL unless a command signals it
  size_t number;
};

ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *description,
                            ze_context_handle_t *made) {
  STARTED();
  RULE(description->stype == 0xd && driver == &drivers[1], "a context of the wrong type or driver");
  *made = &context;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeMemAllocDevice(ze_context_handle_t given,
                             const ze_device_mem_alloc_desc_t *description, size_t bytes,
                             size_t alignment, ze_device_handle_t device, void **data) {
  STARTED();
  RULE(given == &context && description->stype == 0x15 && bytes > 0, "a wrong allocation");
  return (*data = double_allocate(bytes)) ? ZE_RESULT_SUCCESS : OUT_OF_DEVICE_MEMORY;
}

ze_result_t zeMemAllocHost(ze_context_handle_t given, const ze_host_mem_alloc_desc_t *description,
                           size_t bytes, size_t alignment, void **data) {
  STARTED();
  RULE(given == &context && description->stype == 0x16, "a wrong allocation");
  return (*data = runtime_pin(bytes)) ? ZE_RESULT_SUCCESS : OUT_OF_DEVICE_MEMORY;
}

ze_result_t zeMemFree(ze_context_handle_t given, void *data) {
  STARTED();
  double_free(data);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListCreateImmediate(ze_context_handle_t given, ze_device_handle_t device,
                                         const ze_command_queue_desc_t *description,
                                         ze_command_list_handle_t *made) {
  STARTED();
  RULE(given == &context && description->stype == 0xe && device != &other, "a wrong list");
  *made = (ze_command_list_handle_t)double_new_stream();
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t list, void *to, const void *from,
                                          size_t bytes, ze_event_handle_t signal,
                                          uint32_t wait_count, ze_event_handle_t *waits) {
  STARTED();
  RULE(runtime_is_idle(list), "a copy may overtake the one before it");
  RULE(signal && !signal->stream, "an event is signalled again without a reset");
  runtime_copy(to, from, bytes,
               runtime_is_pinned(from, bytes) ? 1
               : runtime_is_pinned(to, bytes) ? 2
                                              : 3,
               list);
  *signal = (struct ze_event){(void *)list, double_enqueued((void *)list)};
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventPoolCreate(ze_context_handle_t given, const ze_event_pool_desc_t *description,
                              uint32_t device_count, ze_device_handle_t *devices,
                              ze_event_pool_handle_t *made) {
  STARTED();
  RULE(description->stype == 0x10 && description->flags & 1, "events that the host cannot see");
  *made = &pool;
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventCreate(ze_event_pool_handle_t given, const ze_event_desc_t *description,
                          ze_event_handle_t *made) {
  STARTED();
  RULE(description->stype == 0x11 && description->signal & 4, "an event that flushes no cache");
  *made = memory_zeroed(1, sizeof **made);
  return ZE_RESULT_SUCCESS;
}

ze_result_t zeEventQueryStatus(ze_event_handle_t event) {
  STARTED();
  return event->stream && double_has_run(event->stream, event->number) ? ZE_RESULT_SUCCESS
                                                                       : ZE_RESULT_NOT_READY;
}

ze_result_t zeEventHostReset(ze_event_handle_t event) {
  STARTED();
  RULE(!event->stream || double_has_run(event->stream, event->number),
       "a reset of an event in use");
  event->stream = NULL;
  return ZE_RESULT_SUCCESS;
}
