// The CUDA driver's functions, which are loaded at first use.
#pragma once

#include "base/library.h"
#include "device/cuda/api.h"

extern struct driver {
#define X(name, parameters) CUresult(*name) parameters;
  CUDA_FUNCTIONS(X)
#undef X
} driver;

extern struct library driver_library;

// Returns whether a call has succeeded, and sets the error if not.
bool driver_check(CUresult result, const char *call, struct error *error);
#define DRIVER(error, name, ...) driver_check(driver.name(__VA_ARGS__), #name, error)
