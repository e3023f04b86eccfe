// The kinds of device that this build knows.
#include "device/device.h"

#include <string.h>

static const struct device *const devices[] = {&device_cpu};

const struct device *device_find(const char *type) {
  for (size_t i = 0; i < LENGTH(devices); i++) {
    if (strcmp(devices[i]->type, type) == 0) {
      return devices[i];
    }
  }
  return NULL;
}
