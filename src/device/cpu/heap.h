// The allocator of CPU tensors, whose memory the node's other ranks can map. Thread-safe.
#pragma once

#include "device/device.h"

// The memory is aligned to a cache line, and not cleared.
bool heap_allocate(struct allocation *allocation, size_t bytes, struct error *error);
void heap_release(const struct allocation *allocation);
