// Compiles only if our declarations equal Level Zero's. tests/interop/vendors_spec.lua builds it.
#include <level_zero/ze_api.h>
#include <stddef.h>

#include "device/level_zero/api.h"

#define X(name, value) _Static_assert(name == (value), #name);
ZE_CONSTANTS(X)
#undef X

#define X(result, name, parameters, optional) result(*check_##name) parameters = name;
ZE_FUNCTIONS(X)
#undef X

#define SAME(ours, theirs, field)                                                                  \
  _Static_assert(sizeof(struct ours) == sizeof(theirs) &&                                          \
                     offsetof(struct ours, field) == offsetof(theirs, field),                      \
                 #field)
SAME(ze_properties, ze_device_properties_t, type);
SAME(ze_properties, ze_device_properties_t, uuid);
SAME(ze_properties, ze_device_properties_t, name);
SAME(ze_memory, ze_device_memory_properties_t, totalSize);
SAME(ze_pci, ze_pci_ext_properties_t, address);
