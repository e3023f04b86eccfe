// Matrix products on the system's BLAS, which is loaded at first use.
#pragma once

#include "device/device.h"

bool blas_multiply(const struct product *product, struct error *error);
