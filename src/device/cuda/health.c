// Reads a GPU's state. check/gpu.lua decides what is a fault.
#include "device/cuda/health.h"

#include "base/library.h"
#include "device/cuda/nvml_api.h"

// Each generation of GPUs has more links. NVML refuses the number of one that does not exist.
#define NVLINK_LIMIT 72

static struct { NVML_FUNCTIONS(LIBRARY_POINTER) } nvml;

#define LIBRARY_TABLE nvml
static const struct library_symbol symbols[] = {NVML_FUNCTIONS(LIBRARY_SYMBOL){0}};

static struct library library = {.soname = "libnvidia-ml.so.1",
                                 .variable = "DISTRUN_NVML_LIBRARY",
                                 .directories = (const char *const[]){"/usr/local/nvidia", NULL},
                                 .folders = (const char *const[]){"lib64", "lib", NULL},
                                 .symbols = symbols};

static nvmlDevice_t gpu;
static nvmlEventSet_t events;

static bool check(unsigned result, const char *call, struct error *error) {
  return result == NVML_SUCCESS ||
         error_set(error, "%s failed: %s", call, nvml.nvmlErrorString(result));
}

static bool open_gpu(const char *pci, struct error *error) {
  if (!library_load(&library, error) || !check(nvml.nvmlInit_v2(), "nvmlInit", error) ||
      !check(nvml.nvmlDeviceGetHandleByPciBusId_v2(pci, &gpu), "nvmlDeviceGetHandle", error)) {
    gpu = NULL;
    return false;
  }
  if (nvml.nvmlEventSetCreate(&events) != NVML_SUCCESS ||
      nvml.nvmlDeviceRegisterEvents(gpu, nvmlEventTypeXidCriticalError, events) != NVML_SUCCESS) {
    events = NULL;
  }
  return true;
}

// Returns whether a query has succeeded.
static bool note(struct gpu_health *health, unsigned result) {
  if (result == NVML_ERROR_GPU_IS_LOST || result == NVML_ERROR_RESET_REQUIRED) {
    health->loss = nvml.nvmlErrorString(result);
  }
  return result == NVML_SUCCESS;
}

// Reaching the power limit is normal under load, and so is not among these.
static const char *describe_throttling(unsigned long long reasons) {
  if (reasons & nvmlClocksThrottleReasonHwPowerBrakeSlowdown) {
    return "the power supply's brake";
  }
  if (reasons &
      (nvmlClocksThrottleReasonHwThermalSlowdown | nvmlClocksThrottleReasonSwThermalSlowdown)) {
    return "its temperature";
  }
  return reasons & nvmlClocksThrottleReasonHwSlowdown ? "a hardware slowdown" : NULL;
}

static void read_nvlinks(struct gpu_health *health) {
  for (unsigned link = 0; link < NVLINK_LIMIT; link++) {
    unsigned is_active;
    unsigned long long count;
    if (!note(health, nvml.nvmlDeviceGetNvLinkState(gpu, link, &is_active)) || !is_active) {
      continue;
    }
    health->active_nvlinks++;
    if (nvml.nvmlDeviceGetNvLinkErrorCounter &&
        note(health, nvml.nvmlDeviceGetNvLinkErrorCounter(gpu, link, NVML_NVLINK_ERROR_DL_RECOVERY,
                                                          &count))) {
      health->nvlink_recoveries += count;
    }
  }
}

bool health_read(const char *pci, struct gpu_health *health, struct error *error) {
  if (!gpu && !open_gpu(pci, error)) {
    return false;
  }
  *health = (struct gpu_health){0};
  unsigned long long wide;
  unsigned values[4];
  if (note(health, nvml.nvmlDeviceGetTotalEccErrors(gpu, NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
                                                    NVML_VOLATILE_ECC, &wide))) {
    health->uncorrected_errors = wide;
  }
  if (note(health,
           nvml.nvmlDeviceGetRemappedRows(gpu, &values[0], &values[1], &values[2], &values[3]))) {
    health->is_remap_pending = values[2];
    health->has_remap_failed = values[3];
  }
  if (note(health, nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu, values))) {
    health->is_retirement_pending = values[0];
  }
  if (nvml.nvmlDeviceGetCurrentClocksThrottleReasons &&
      note(health, nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu, &wide))) {
    health->throttle_reason = describe_throttling(wide);
  }
  if (note(health, nvml.nvmlDeviceGetCurrPcieLinkWidth(gpu, &values[0])) &&
      note(health, nvml.nvmlDeviceGetMaxPcieLinkWidth(gpu, &values[1]))) {
    health->pcie_width = values[0];
    health->max_pcie_width = values[1];
  }
  values[0] = 0; // With no room for the processes, NVML gives their number.
  if (nvml.nvmlDeviceGetComputeRunningProcesses_v2 &&
      nvml.nvmlDeviceGetComputeRunningProcesses_v2(gpu, values, NULL) ==
          NVML_ERROR_INSUFFICIENT_SIZE) {
    health->processes = values[0];
  }
  read_nvlinks(health);
  for (nvmlEventData_t event; events && health->xid_count < HEALTH_XID_LIMIT &&
                              note(health, nvml.nvmlEventSetWait_v2(events, &event, 0));) {
    health->xids[health->xid_count++] = event.data;
  }
  return true;
}
