// The CUDA driver, and this rank's context on its one device.
#pragma once

#include <stdint.h>

#include "base/library.h"
#include "device/cuda/api.h"

extern struct driver {
#define X(name, parameters) CUresult(*name) parameters;
  CUDA_FUNCTIONS(X)
#undef X
  // Set once the context exists. Local operations and the script's own work go on `stream`, and
  // collectives on `collective_stream`, so that the two overlap.
  CUstream stream, collective_stream;
} driver;

extern struct library driver_library;

// Whether a call succeeded, with the words for its error if not.
bool driver_check(CUresult result, const char *call, struct problem *problem);
#define DRIVER(problem, name, ...) driver_check(driver.name(__VA_ARGS__), #name, problem)

// Loads and starts the driver, and counts the visible devices.
bool driver_count(int *count, struct problem *problem);

// Names the device, before the first driver_enter.
void driver_select(int index);
// Makes the device's context current on this thread, which every other call needs.
bool driver_enter(struct problem *problem);

static inline CUdeviceptr driver_address(const void *pointer) { return (uintptr_t)pointer; }
