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
SAME(ze_context_description, ze_context_desc_t, flags);
SAME(ze_queue_description, ze_command_queue_desc_t, mode);
SAME(ze_pool_description, ze_event_pool_desc_t, count);
SAME(ze_event_description, ze_event_desc_t, signal);
SAME(ze_device_memory_description, ze_device_mem_alloc_desc_t, ordinal);
SAME(ze_host_memory_description, ze_host_mem_alloc_desc_t, flags);
