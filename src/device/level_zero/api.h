// The part of Level Zero that we use, so that building does not need it. tests/toolkit/level_zero.c
// checks these declarations against the real header.
#pragma once

#include <stddef.h>
#include <stdint.h>

// clang-format off
#define ZE_CONSTANTS(X) \
  X(ZE_RESULT_SUCCESS, 0) X(ZE_RESULT_ERROR_UNINITIALIZED, 0x78000001) X(ZE_INIT_FLAG_GPU_ONLY, 1) \
  X(ZE_DEVICE_TYPE_GPU, 1) X(ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, 3) \
  X(ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES, 7) X(ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES, 0x10008) \
  X(ZE_RESULT_NOT_READY, 1) X(ZE_STRUCTURE_TYPE_CONTEXT_DESC, 0xd) \
  X(ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC, 0xe) X(ZE_STRUCTURE_TYPE_EVENT_POOL_DESC, 0x10) \
  X(ZE_STRUCTURE_TYPE_EVENT_DESC, 0x11) X(ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC, 0x15) \
  X(ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, 0x16) X(ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS, 2) \
  X(ZE_EVENT_POOL_FLAG_HOST_VISIBLE, 1) X(ZE_EVENT_SCOPE_FLAG_HOST, 4)
// clang-format on

// The fields that we read have Level Zero's names.
struct ze_properties {
  uint32_t stype;
  void *pNext;
  uint32_t type;
  char unread[76];
  uint8_t uuid[16];
  char name[256];
};

struct ze_memory { // NOLINT(clang-analyzer-optin.performance.Padding): the layout is not ours
  uint32_t stype;
  void *pNext;
  uint32_t unread[3];
  uint64_t totalSize;
  char name[256];
};

struct ze_pci {
  uint32_t stype;
  void *pNext;
  uint32_t address[4]; // domain, bus, device, function
  int64_t unread[2];
};

// Each description starts with its type and a pointer, and its other fields are numbers of 32 bits.
#define ZE_DESCRIPTION(name, ...)                                                                  \
  struct name {                                                                                    \
    uint32_t stype;                                                                                \
    const void *pNext;                                                                             \
    uint32_t __VA_ARGS__;                                                                          \
  }
ZE_DESCRIPTION(ze_context_description, flags);
ZE_DESCRIPTION(ze_queue_description, ordinal, index, flags, mode, priority);
ZE_DESCRIPTION(ze_pool_description, flags, count);
ZE_DESCRIPTION(ze_event_description, index, signal, wait);
ZE_DESCRIPTION(ze_device_memory_description, flags, ordinal);
ZE_DESCRIPTION(ze_host_memory_description, flags);

#ifndef ZE_APICALL
#define X(name, value) name = (value),
enum { ZE_CONSTANTS(X) };
#undef X
typedef unsigned ze_result_t;
typedef struct ze_driver *ze_driver_handle_t;
typedef struct ze_device *ze_device_handle_t;
typedef struct ze_properties ze_device_properties_t;
typedef struct ze_memory ze_device_memory_properties_t;
typedef struct ze_pci ze_pci_ext_properties_t;
typedef struct ze_context *ze_context_handle_t;
typedef struct ze_command_list *ze_command_list_handle_t;
typedef struct ze_event_pool *ze_event_pool_handle_t;
typedef struct ze_event *ze_event_handle_t;
typedef struct ze_context_description ze_context_desc_t;
typedef struct ze_queue_description ze_command_queue_desc_t;
typedef struct ze_pool_description ze_event_pool_desc_t;
typedef struct ze_event_description ze_event_desc_t;
typedef struct ze_device_memory_description ze_device_mem_alloc_desc_t;
typedef struct ze_host_memory_description ze_host_mem_alloc_desc_t;
#endif

// X(result, name, parameters, optional). A library that lacks an optional function is accepted.
// clang-format off
#define ZE_FUNCTIONS(X) \
  X(ze_result_t, zeInit, (uint32_t), 0) \
  X(ze_result_t, zeDriverGet, (uint32_t *, ze_driver_handle_t *), 0) \
  X(ze_result_t, zeDeviceGet, (ze_driver_handle_t, uint32_t *, ze_device_handle_t *), 0) \
  X(ze_result_t, zeDeviceGetProperties, (ze_device_handle_t, ze_device_properties_t *), 0) \
  X(ze_result_t, zeDeviceGetMemoryProperties, (ze_device_handle_t, uint32_t *, \
                                               ze_device_memory_properties_t *), 0) \
  X(ze_result_t, zeDevicePciGetPropertiesExt, (ze_device_handle_t, ze_pci_ext_properties_t *), 1) \
  X(ze_result_t, zeContextCreate, (ze_driver_handle_t, const ze_context_desc_t *, ze_context_handle_t *), 0) \
  X(ze_result_t, zeMemAllocDevice, (ze_context_handle_t, const ze_device_mem_alloc_desc_t *, size_t, \
                                    size_t, ze_device_handle_t, void **), 0) \
  X(ze_result_t, zeMemAllocHost, (ze_context_handle_t, const ze_host_mem_alloc_desc_t *, size_t, \
                                  size_t, void **), 0) \
  X(ze_result_t, zeMemFree, (ze_context_handle_t, void *), 0) \
  X(ze_result_t, zeCommandListCreateImmediate, (ze_context_handle_t, ze_device_handle_t, \
                                                const ze_command_queue_desc_t *, ze_command_list_handle_t *), 0) \
  X(ze_result_t, zeCommandListAppendMemoryCopy, (ze_command_list_handle_t, void *, const void *, size_t, \
                                                 ze_event_handle_t, uint32_t, ze_event_handle_t *), 0) \
  X(ze_result_t, zeEventPoolCreate, (ze_context_handle_t, const ze_event_pool_desc_t *, uint32_t, \
                                     ze_device_handle_t *, ze_event_pool_handle_t *), 0) \
  X(ze_result_t, zeEventCreate, (ze_event_pool_handle_t, const ze_event_desc_t *, ze_event_handle_t *), 0) \
  X(ze_result_t, zeEventQueryStatus, (ze_event_handle_t), 0) \
  X(ze_result_t, zeEventHostReset, (ze_event_handle_t), 0)
// clang-format on
