// What the doubles of the vendors' runtimes share: visible devices, pinned memory, copies and
// events. The fault "slow_stream=N" delays every copy and kernel by N microseconds.
#pragma once

#include <string.h>

#include "double.h"

#define RUNTIME_DEVICE_LIMIT 64

// The physical number of each visible device. runtime_init fills it in.
extern struct runtime_devices {
  int count;
  int physical[RUNTIME_DEVICE_LIMIT];
} runtime_visible;

// Makes all of `vendor`'s devices visible. Their number is DOUBLE_<vendor>_DEVICES, or else
// DOUBLE_DEVICES. Returns false if the runtime was initialized already.
bool runtime_init(const char *vendor);
// Keeps the devices of a list like "2,0", up to its first bad entry. NULL keeps all. Device N also
// has the name GPU-NNNNNNNN, in which each byte is N + 16.
void runtime_filter(const char *list);
// The vendor whose runtime has been initialized in this process, or "".
const char *runtime_vendor(void);

#define STARTED()                                                                                  \
  MAY_FAIL();                                                                                      \
  RULE(*runtime_vendor(), "%s before the runtime has begun in this process", __func__)
#define IN_CONTEXT()                                                                               \
  STARTED();                                                                                       \
  RULE(double_current_device() >= 0, "%s on a thread with no current context", __func__)

// Allocates pinned host memory. Returns NULL after too many allocations.
void *runtime_pin(size_t bytes);
bool runtime_is_pinned(const void *memory, size_t bytes);
void runtime_delay(void);
// `kind` is 1 for a copy to the device, 2 for one to the host, and 3 for one on the device. Without
// a stream, the copy is made at once.
void runtime_copy(void *to, const void *from, size_t bytes, unsigned kind, void *stream);

bool runtime_is_idle(void *stream);
void runtime_stream_wait_event(void *stream, void *event);
void *runtime_new_event(bool is_timed);
void runtime_record(void *event, void *stream);
bool runtime_has_happened(void *event);
// Returns false until both events have happened.
bool runtime_event_elapsed(float *milliseconds, const void *start, const void *end);
