// The CUDA driver. We use the primary context, which NCCL and cuBLAS use too.
#include "device/cuda/driver.h"

#include <pthread.h>
#include <stdlib.h>

struct driver driver;

static const struct library_symbol symbols[] = {
#define X(name, parameters) {#name, &driver.name, false},
    CUDA_FUNCTIONS(X)
#undef X
        {0}};

struct library driver_library = {
    .soname = "libcuda.so.1", .variable = "DISTRUN_CUDA_LIBRARY", .symbols = symbols};

static int selected;
static CUcontext context;

bool driver_check(CUresult result, const char *call, struct problem *problem) {
  if (result == CUDA_SUCCESS) {
    return true;
  }
  if (result == CUDA_ERROR_STUB_LIBRARY) { // whose cuGetErrorString says nothing
    return problem_set(problem, "%s is the toolkit's stub, and not a driver", driver_library.path);
  }
  const char *text = NULL;
  driver.cuGetErrorString(result, &text);
  return problem_set(problem, "%s failed: %s (CUDA error %u)", call, text ? text : "unknown",
                     result);
}

// The driver itself reads CUDA_VISIBLE_DEVICES, so every form of it means what it does elsewhere.
bool driver_count(int *count, struct problem *problem) {
  *count = 0;
  if (!library_load(&driver_library, problem)) {
    return false;
  }
  CUresult result = driver.cuInit(0);
  return result == CUDA_ERROR_NO_DEVICE ||
         (driver_check(result, "cuInit", problem) && DRIVER(problem, cuDeviceGetCount, count));
}

void driver_select(int index) {
  selected = index;
  // It would give every communicator one address. No thread of ours reads the environment yet.
  unsetenv("NCCL_COMM_ID");
}

static bool create_context(struct problem *problem) {
  int count;
  CUdevice device;
  return driver_count(&count, problem) && DRIVER(problem, cuDeviceGet, &device, selected) &&
         DRIVER(problem, cuDevicePrimaryCtxRetain, &context, device) &&
         DRIVER(problem, cuCtxSetCurrent, context) &&
         DRIVER(problem, cuStreamCreate, &driver.collective_stream, CU_STREAM_NON_BLOCKING) &&
         DRIVER(problem, cuStreamCreate, &driver.stream, CU_STREAM_NON_BLOCKING);
}

bool driver_enter(struct problem *problem) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static _Thread_local bool entered;
  if (!entered) {
    pthread_mutex_lock(&lock);
    entered = driver.stream ? DRIVER(problem, cuCtxSetCurrent, context) : create_context(problem);
    pthread_mutex_unlock(&lock);
  }
  return entered;
}
