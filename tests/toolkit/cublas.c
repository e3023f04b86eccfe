// Compiles only if our declarations equal cuBLAS's. tests/spec/device/toolkit_spec.lua builds it.
#include <cublas_v2.h>
#include <cuda.h>

#include "device/cuda/cublas_api.h"

#define X(name, value) _Static_assert(name == (value), #name);
CUBLAS_CONSTANTS(X)
#undef X

#define X(result, name, parameters, optional) result(*const check_##name) parameters = name;
CUBLAS_FUNCTIONS(X)

int main(void) { return 0; }
