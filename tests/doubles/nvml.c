// A double of NVML. A fault such as "ecc=2@1" sets one reading; the names are in the calls of
// `reading`. The fault "xid=N" is one event, which comes at the second look for any.
#include "device/cuda/nvml_api.h"
#include "double.h"

#include <stdlib.h>

#define X(result, name, parameters, optional) result name parameters;
NVML_FUNCTIONS(X)
#undef X

enum { INVALID_ARGUMENT = 2, LINKS = 12 };

static char handle;
static bool is_started, is_watching;

static unsigned reading(const char *name, unsigned healthy) {
  RULE(is_started, "NVML is used before nvmlInit");
  return double_fault(name) < 0 ? healthy : (unsigned)double_fault(name);
}

unsigned nvmlInit_v2(void) {
  MAY_FAIL();
  is_started = true;
  return NVML_SUCCESS;
}

const char *nvmlErrorString(unsigned result) {
  return result == NVML_ERROR_GPU_IS_LOST ? "GPU is lost" : "an error of the double";
}

unsigned nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *device) {
  char *rest;
  *device = (nvmlDevice_t)&handle;
  return strtol(address, &rest, 16) == 0 && *rest == ':' ? NVML_SUCCESS : INVALID_ARGUMENT;
}

unsigned nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, unsigned type, unsigned counter,
                                     unsigned long long *count) {
  MAY_FAIL();
  bool is_fault = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && counter == NVML_VOLATILE_ECC;
  *count = is_fault ? reading("ecc", 0) : 7; // Healthy GPUs have some corrected errors.
  return NVML_SUCCESS;
}

unsigned nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned *corrected, unsigned *uncorrected,
                                   unsigned *is_pending, unsigned *has_failed) {
  *corrected = *uncorrected = 1;
  *is_pending = reading("remap_pending", 0);
  *has_failed = reading("remap_failed", 0);
  return NVML_SUCCESS;
}

// A GPU that remaps rows retires no pages.
unsigned nvmlDeviceGetRetiredPagesPendingStatus(nvmlDevice_t device, unsigned *is_pending) {
  *is_pending = 1;
  return reading("retirement_pending", 0) ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

unsigned nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device,
                                                   unsigned long long *reasons) {
  *reasons = reading("throttle", 0x04); // That is the power limit.
  return NVML_SUCCESS;
}

unsigned nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, unsigned *is_active) {
  *is_active = link < reading("nvlinks", LINKS);
  return link < LINKS ? NVML_SUCCESS : INVALID_ARGUMENT;
}

unsigned nvmlDeviceGetNvLinkErrorCounter(nvmlDevice_t device, unsigned link, unsigned counter,
                                         unsigned long long *count) {
  static unsigned long long recoveries = 3; // Those of long ago are no fault.
  recoveries += link == 0 ? reading("nvlink_errors", 0) : 0;
  *count = link == 0 ? recoveries : 0;
  return NVML_SUCCESS;
}

unsigned nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned *width) {
  *width = reading("pcie_width", 16);
  return NVML_SUCCESS;
}

unsigned nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned *width) {
  *width = 16;
  return NVML_SUCCESS;
}

unsigned nvmlDeviceGetComputeRunningProcesses_v2(nvmlDevice_t device, unsigned *count,
                                                 nvmlProcessInfo_v2_t *processes) {
  RULE(*count == 0, "this double only counts processes");
  *count = reading("processes", 1);
  return NVML_ERROR_INSUFFICIENT_SIZE;
}

unsigned nvmlEventSetCreate(nvmlEventSet_t *events) {
  *events = (nvmlEventSet_t)&handle;
  return NVML_SUCCESS;
}

unsigned nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types,
                                  nvmlEventSet_t events) {
  is_watching = types & nvmlEventTypeXidCriticalError;
  return NVML_SUCCESS;
}

unsigned nvmlEventSetWait_v2(nvmlEventSet_t events, nvmlEventData_t *event, unsigned timeout) {
  static int looks;
  *event = (nvmlEventData_t){.type = nvmlEventTypeXidCriticalError, .data = reading("xid", 0)};
  return ++looks == 2 && is_watching && event->data ? NVML_SUCCESS : NVML_ERROR_TIMEOUT;
}
