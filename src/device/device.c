// The kinds of device that this build knows, and what they share.
#include "device/device.h"

#include <string.h>

static const struct device *const devices[] = {&device_cpu, &device_cuda, &device_rocm, &device_npu,
                                               &device_xpu};

const struct device *device_find(const char *type) {
  for (size_t i = 0; i < LENGTH(devices); i++) {
    if (strcmp(devices[i]->type, type) == 0) {
      return devices[i];
    }
  }
  return NULL;
}

void device_set_uuid(struct device_description *description, const char *prefix,
                     const void *bytes) {
  size_t at = text_format(description->uuid, sizeof description->uuid, "%s", prefix);
  for (size_t i = 0; i < 16; i++) {
    at +=
        text_format(description->uuid + at, sizeof description->uuid - at, "%s%02x",
                    i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "", ((const unsigned char *)bytes)[i]);
  }
}

bool device_copy_each_row(const struct device *device, const struct rows *rows,
                          struct error *error) {
  bool ok = true;
  for (size_t i = 0; ok && i < rows->count; i++) {
    ok = device->copy(rows->target + i * rows->target_pitch, rows->source + i * rows->source_pitch,
                      rows->width, error);
  }
  return ok;
}
