// Compiles only if our declarations equal oneCCL's. tests/interop/vendors_spec.lua builds it.
#include <oneapi/ccl.h>

#include "backend/cpu_library/ccl_api.h"

#define X(name, value) static_assert(name == (value), #name);
CCL_CONSTANTS(X)
#undef X

#define X(result, name, parameters, optional) result(*check_##name) parameters = name;
CCL_FUNCTIONS(X)
#undef X

static_assert(sizeof(onecclUniqueId) == 4096 && sizeof(onecclRedOp_t) == 4, "sizes");
