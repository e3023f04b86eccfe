// A double of Level Zero's loader. Its first driver has one device that is not a GPU, and its
// second driver has the GPUs.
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
