// Loads the CUDA driver's functions, and turns its results into error texts.
#include "device/cuda/driver.h"

struct driver driver;

static const struct library_symbol symbols[] = {
#define X(name, parameters) {#name, &driver.name, false},
    CUDA_FUNCTIONS(X)
#undef X
        {0}};

struct library driver_library = {
    .soname = "libcuda.so.1",
    .variable = "DISTRUN_CUDA_LIBRARY",
    .directories = (const char *const[]){"/usr/local/nvidia", NULL}, // as in containers
    .folders = (const char *const[]){"lib64", "lib", NULL},
    .symbols = symbols};

bool driver_check(CUresult result, const char *call, struct error *error) {
  if (result == CUDA_SUCCESS) {
    return true;
  }
  if (result == CUDA_ERROR_STUB_LIBRARY) { // the stub's cuGetErrorString gives no text
    return error_set(error, "%s is the toolkit's stub, and not a driver", driver_library.path);
  }
  const char *text = NULL;
  driver.cuGetErrorString(result, &text);
  return error_set(error, "%s failed: %s (CUDA error %u)", call, text ? text : "unknown", result);
}
