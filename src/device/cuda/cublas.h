// Matrix products on cuBLAS, which is loaded at first use. Only the script's thread may call this.
#pragma once

#include "device/device.h"

bool cublas_multiply(const struct product *product, struct error *error);
