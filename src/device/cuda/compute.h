// Local operations on CUDA tensors.
#pragma once

#include "device/device.h"

// The kernels as PTX, which the build generates. The text is empty if the build had no nvcc.
extern const char cuda_ptx[];

// Loads the kernels at its first call, so accelerator_enter must have been called.
bool cuda_load_kernels(struct error *error);
bool cuda_compute(const struct computation *job, struct scalar *result, struct error *error);
bool cuda_copy_rows(const struct rows *rows, struct error *error);
