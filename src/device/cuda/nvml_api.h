// The part of NVML that we use. tests/toolkit/nvml.c checks it against the real header.
#pragma once

#define NVML_CONSTANTS(X)                                                                          \
  X(NVML_SUCCESS, 0)                                                                               \
  X(NVML_ERROR_NOT_SUPPORTED, 3)                                                                   \
  X(NVML_ERROR_INSUFFICIENT_SIZE, 7)                                                               \
  X(NVML_ERROR_TIMEOUT, 10)                                                                        \
  X(NVML_ERROR_GPU_IS_LOST, 15)                                                                    \
  X(NVML_ERROR_RESET_REQUIRED, 16)                                                                 \
  X(NVML_MEMORY_ERROR_TYPE_UNCORRECTED, 1)                                                         \
  X(NVML_VOLATILE_ECC, 0)                                                                          \
  X(NVML_NVLINK_ERROR_DL_RECOVERY, 1)                                                              \
  X(nvmlEventTypeXidCriticalError, 0x08)                                                           \
  X(nvmlClocksThrottleReasonHwSlowdown, 0x08)                                                      \
  X(nvmlClocksThrottleReasonSwThermalSlowdown, 0x20)                                               \
  X(nvmlClocksThrottleReasonHwThermalSlowdown, 0x40)                                               \
  X(nvmlClocksThrottleReasonHwPowerBrakeSlowdown, 0x80)

struct nvml_event {
  struct nvmlDevice_st *device;
  unsigned long long type, data;
  unsigned gpu_instance, compute_instance;
};

#ifndef NVML_API_VERSION
#define X(name, value) name = (value),
enum { NVML_CONSTANTS(X) };
#undef X
typedef struct nvmlDevice_st *nvmlDevice_t;
typedef struct nvmlEventSet_st *nvmlEventSet_t;
typedef struct nvml_event nvmlEventData_t;
typedef struct nvml_process nvmlProcessInfo_v2_t; // We only count them.
#endif

// The header's enumerations are unsigned.
// clang-format off
#define NVML_FUNCTIONS(X) \
  X(unsigned, nvmlInit_v2, (void), false) \
  X(const char *, nvmlErrorString, (unsigned), false) \
  X(unsigned, nvmlDeviceGetHandleByPciBusId_v2, (const char *, nvmlDevice_t *), false) \
  X(unsigned, nvmlDeviceGetTotalEccErrors, (nvmlDevice_t, unsigned, unsigned, unsigned long long *), false) \
  X(unsigned, nvmlDeviceGetRemappedRows, (nvmlDevice_t, unsigned *, unsigned *, unsigned *, unsigned *), false) \
  X(unsigned, nvmlDeviceGetRetiredPagesPendingStatus, (nvmlDevice_t, unsigned *), false) \
  X(unsigned, nvmlDeviceGetCurrentClocksThrottleReasons, (nvmlDevice_t, unsigned long long *), true) \
  X(unsigned, nvmlDeviceGetNvLinkState, (nvmlDevice_t, unsigned, unsigned *), false) \
  X(unsigned, nvmlDeviceGetNvLinkErrorCounter, (nvmlDevice_t, unsigned, unsigned, unsigned long long *), true) \
  X(unsigned, nvmlDeviceGetCurrPcieLinkWidth, (nvmlDevice_t, unsigned *), false) \
  X(unsigned, nvmlDeviceGetMaxPcieLinkWidth, (nvmlDevice_t, unsigned *), false) \
  X(unsigned, nvmlDeviceGetComputeRunningProcesses_v2, (nvmlDevice_t, unsigned *, nvmlProcessInfo_v2_t *), true) \
  X(unsigned, nvmlEventSetCreate, (nvmlEventSet_t *), false) \
  X(unsigned, nvmlDeviceRegisterEvents, (nvmlDevice_t, unsigned long long, nvmlEventSet_t), false) \
  X(unsigned, nvmlEventSetWait_v2, (nvmlEventSet_t, nvmlEventData_t *, unsigned), false)
// clang-format on
