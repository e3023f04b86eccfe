// The state of an NVIDIA GPU, from NVML, which is loaded at first use.
#pragma once

#include "base/common.h"

#define HEALTH_XID_LIMIT 16

// What a GPU does not support stays 0.
struct gpu_health {
  const char *loss; // why the GPU cannot be used any more, or NULL
  unsigned long long uncorrected_errors, nvlink_recoveries;
  unsigned is_remap_pending, has_remap_failed, is_retirement_pending;
  unsigned active_nvlinks, pcie_width, max_pcie_width, processes;
  const char *throttle_reason; // or NULL
  // The XID events since the previous call. The first call begins to watch for them.
  unsigned long long xids[HEALTH_XID_LIMIT];
  int xid_count;
};

// A process may ask about only one GPU.
bool health_read(const char *pci, struct gpu_health *health, struct error *error);
