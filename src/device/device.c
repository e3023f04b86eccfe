// The kinds of device that this build knows, and what they share.
#include "device/device.h"

#include <stdlib.h>
#include <string.h>

#define HOST_STEP_ELEMENTS (256 * KIB)

static const struct device *const devices[] = {&device_cpu, &device_cuda};

const struct device *device_find(const char *type) {
  for (size_t i = 0; i < LENGTH(devices); i++) {
    if (strcmp(devices[i]->type, type) == 0) {
      return devices[i];
    }
  }
  return NULL;
}

bool device_copy_each_row(const struct device *device, const struct rows *rows,
                          struct problem *problem) {
  bool going = true;
  for (size_t i = 0; going && i < rows->count; i++) {
    going = device->copy(rows->target + i * rows->target_pitch,
                         rows->source + i * rows->source_pitch, rows->width, problem);
  }
  return going;
}

bool device_compute_through_host(const struct device *device, const struct computation *job,
                                 struct scalar *result, struct problem *problem) {
  size_t room = size_min(job->count, HOST_STEP_ELEMENTS);
  uint64_t *host = memory_zeroed(2 * room, sizeof *host);
  bool gives_result = computation_gives_result(job);
  size_t size = dtype_size(job->dtype);
  size_t source_size = dtype_size(job->source_dtype);
  bool going = true;
  for (size_t done = 0; going && done < job->count; done += room) {
    struct computation step = *job;
    step.target = host;
    step.source = job->source ? host + room : NULL;
    step.count = size_min(room, job->count - done);
    step.first += done;
    char *target = (char *)job->target + done * size;
    struct scalar part = {0};
    going = (!job->source ||
             device->download(host + room, (const char *)job->source + done * source_size,
                              step.count * source_size, problem)) &&
            (!(gives_result || job->kind == COMPUTE_COMBINE) ||
             device->download(host, target, step.count * size, problem)) &&
            device_cpu.compute(&step, &part, problem) &&
            (gives_result || device->upload(target, host, step.count * size, problem));
    if (gives_result) {
      *result = done == 0 ? part : computation_merge(job, *result, part);
    }
  }
  free(host);
  return going;
}
