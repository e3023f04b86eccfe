// This rank's accelerator: cached memory, staged copies and the main stream, on a vendor's runtime.
#pragma once

#include "device/device.h"

// Copies between host and device alternate between two pinned buffers of this size, so that the
// device moves one while we fill or empty the other.
#define ACCELERATOR_STAGING_BYTES (2 * MIB)

// HIP and AscendCL have the same numbers for these.
enum direction { DIRECTION_TO_DEVICE = 1, DIRECTION_TO_HOST, DIRECTION_ON_DEVICE };

// What a vendor's runtime provides. The other functions are called only on a thread that has called
// `enter`.
struct accelerator {
  bool (*enter)(int index, struct error *error); // makes the device current on this thread
  bool (*allocate)(void **data, size_t bytes, struct error *error);
  void (*free)(void *data);
  bool (*allocate_pinned)(void **host, size_t bytes, struct error *error);
  bool (*copy)(void *target, const void *source, size_t bytes, enum direction direction,
               void *stream, struct error *error);
  bool (*new_stream)(void **stream, struct error *error);
  bool (*query_stream)(void *stream, bool *is_idle, struct error *error);
  bool (*stream_wait_event)(void *stream, void *until_event, struct error *error);
  bool (*new_event)(void **event, bool is_timed, struct error *error);
  bool (*record_event)(void *event, void *stream, struct error *error);
  bool (*query_event)(void *event, bool *has_happened, struct error *error);
  bool (*event_elapsed)(float *milliseconds, void *start, void *end, struct error *error);
  // Its collectives pass through the host. It then needs neither `stream_wait_event` nor
  // `event_elapsed`, and its streams are not the vendor's own handles.
  bool is_staged;
  // Optional. Without kernels, local operations go through the host.
  bool (*load_kernels)(struct error *error);
};

// A rank uses one accelerator, and must select it before any other call in this file.
// `warn` is told, once, if the vendor has kernels and they do not load.
void accelerator_select(const struct device *device, int index,
                        void (*warn)(const struct error *reason));
void accelerator_note_missing_kernels(const struct error *reason);
// Returns NULL until an accelerator has been selected.
const struct device *accelerator_device(void);
// Makes the device current on this thread, as any library that uses the device needs.
bool accelerator_enter(struct error *error);
// The main stream, which exists after accelerator_enter. Local operations and the script's own work
// go there, and so do the collectives that nothing can overlap with.
void *accelerator_stream(void);
bool accelerator_synchronize(struct error *error);
void accelerator_empty_cache(void);

// For a vendor's `allocate`: sets the error for a full device, and returns false.
bool accelerator_report_full(size_t left, size_t total, struct error *error);

// The parts of an accelerator's `struct device` that are the same for all vendors.
bool accelerator_allocate(struct allocation *allocation, size_t bytes, struct error *error);
void accelerator_release(const struct allocation *allocation);
bool accelerator_upload(void *target, const void *host, size_t bytes, struct error *error);
bool accelerator_download(void *host, const void *source, size_t bytes, struct error *error);
bool accelerator_copy(void *target, const void *source, size_t bytes, struct error *error);
#define ACCELERATOR_MEMORY                                                                         \
  .allocate = accelerator_allocate, .release = accelerator_release, .upload = accelerator_upload,  \
  .download = accelerator_download, .copy = accelerator_copy
// The `compute` of a device that has no kernels.
bool accelerator_compute_through_host(const struct computation *job, struct scalar *result,
                                      struct error *error);
