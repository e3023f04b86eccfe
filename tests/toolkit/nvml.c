// Compiles only if our declarations equal NVML's. tests/interop/vendors_spec.lua compiles it.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define NVML_NO_UNVERSIONED_FUNC_DEFS // so that the header also declares older versions
#include <nvml.h>
#include <stddef.h>

#include "device/cuda/nvml_api.h"

#define X(name, value) _Static_assert(name == (value), #name);
NVML_CONSTANTS(X)
#undef X

_Static_assert(sizeof(struct nvml_event) == sizeof(nvmlEventData_t) &&
                   offsetof(struct nvml_event, data) == offsetof(nvmlEventData_t, eventData),
               "an event");

#define X(result, name, parameters, optional) result(*check_##name) parameters = name;
NVML_FUNCTIONS(X)
