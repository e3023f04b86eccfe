// Intel GPUs, which are listed through Level Zero and hold no tensors.
#include "base/library.h"
#include "device/device.h"
#include "device/level_zero/api.h"

#define LIST_LIMIT 64

static struct { ZE_FUNCTIONS(LIBRARY_POINTER) } ze;

#define LIBRARY_TABLE ze
static const struct library_symbol symbols[] = {ZE_FUNCTIONS(LIBRARY_SYMBOL){0}};

static struct library library = {
    .soname = "libze_loader.so.1", .variable = "DISTRUN_ZE_LIBRARY", .symbols = symbols};

static ze_device_handle_t gpus[LIST_LIMIT];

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

const struct device device_xpu = {
    .type = "xpu", .is_installed = is_installed, .count = count_devices, .describe = describe};
