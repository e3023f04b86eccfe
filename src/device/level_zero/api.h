// The part of Level Zero that we use, so that building does not need it. tests/toolkit/level_zero.c
// checks these declarations against the real header.
#pragma once

#include <stdint.h>

// clang-format off
#define ZE_CONSTANTS(X) \
  X(ZE_RESULT_SUCCESS, 0) X(ZE_RESULT_ERROR_UNINITIALIZED, 0x78000001) X(ZE_INIT_FLAG_GPU_ONLY, 1) \
  X(ZE_DEVICE_TYPE_GPU, 1) X(ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, 3) \
  X(ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES, 7) X(ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES, 0x10008)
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
  X(ze_result_t, zeDevicePciGetPropertiesExt, (ze_device_handle_t, ze_pci_ext_properties_t *), 1)
// clang-format on
