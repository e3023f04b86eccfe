// Compiles only if our declarations equal HIP's. tests/interop/vendors_spec.lua builds it.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include "device/hip/api.h"

#define X(name, value) _Static_assert(name == (value), #name);
HIP_CONSTANTS(X)
#undef X

#define X(result, name, parameters, optional) result(*check_##name) parameters = name;
HIP_FUNCTIONS(X)
#undef X

_Static_assert(sizeof(hipError_t) == 4 && sizeof(hipMemcpyKind) == 4 && sizeof(hipUUID) == 16,
               "sizes");
