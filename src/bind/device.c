// Devices for Lua: listing them, and keeping track of the one that this rank uses.
#include <stdio.h>

#include "bind/backend.h"
#include "bind/in_flight.h"
#include "bind/tensor.h"
#include "control/control.h"
#include "device/accelerator.h"

static const struct device *default_device; // NULL until it is first used
static const struct device *own_device;     // the accelerator; NULL until it is first used
static int own_index;

// The ranks of a node share a driver, so only the first one to notice says it.
static void warn_of_missing_kernels(const struct error *reason) {
  if (!control.shared || !atomic_exchange(&control.shared->has_warned_of_kernels, true)) {
    (void)fprintf(stderr,
                  "distrun: warning: the %s kernels did not load, so local operations go through "
                  "the host, which is slow: %s\n",
                  own_device->type, reason->text);
  }
}

const struct device *bind_check_device(lua_State *L, int index, const char *call) {
  if (!index && default_device) {
    return default_device;
  }
  if (index && lua_type(L, index) == LUA_TSTRING && strcmp(lua_tostring(L, index), "cpu") == 0) {
    return &device_cpu;
  }
  bind_push_function(L, "distrun.process.device", "use");
  lua_pushstring(L, call);
  if (index) {
    lua_pushvalue(L, index);
  } else {
    lua_pushnil(L);
  }
  lua_call(L, 2, 2);
  const struct device *device = device_find(lua_tostring(L, -2));
  if (device->accelerator && !own_device) {
    own_device = device;
    own_index = (int)lua_tointeger(L, -1);
    accelerator_select(device, own_index, warn_of_missing_kernels);
  }
  lua_pop(L, 2);
  if (!index) {
    default_device = device;
  }
  return device;
}

static int forget_default_device(lua_State *L) {
  default_device = NULL;
  return 0;
}

void bind_push_device_name(lua_State *L, const struct device *device) {
  lua_pushfstring(L, device->accelerator ? "%s:%d" : "%s", device->type, own_index);
}

bool bind_uses_accelerator(void) { return own_device != NULL; }

void bind_synchronize(lua_State *L, const char *call) {
  struct error error;
  in_flight_await(L, NULL, NULL);
  if (own_device && !accelerator_synchronize(&error)) {
    bind_raise(L, "%s: %s", call, error.text);
  }
}

static int synchronize(lua_State *L) {
  bind_synchronize(L, "synchronize");
  return 0;
}

static int stream(lua_State *L) {
  const struct accelerator *accelerator = bind_check_device(L, 0, "stream")->accelerator;
  struct error error;
  if (accelerator && !accelerator_enter(&error)) {
    bind_raise(L, "stream: %s", error.text);
  }
  if (accelerator && !accelerator->is_staged) {
    bind_push_pointer(L, accelerator_stream());
  } else {
    lua_pushnil(L);
  }
  return 1;
}

// load_kernels(type) uses a device of that type. It returns true, or nil and the reason.
static int load_kernels(lua_State *L) {
  const struct accelerator *accelerator = bind_check_device(L, 1, "info")->accelerator;
  struct error error = {"this device has none"};
  if (!accelerator || !accelerator->load_kernels || !accelerator_enter(&error) ||
      !accelerator->load_kernels(&error)) {
    return bind_push_nil_error(L, error.text);
  }
  lua_pushboolean(L, true);
  return 1;
}

static int empty_cache(lua_State *L) {
  if (own_device) {
    accelerator_empty_cache();
  }
  return 0;
}

// Returns whether a device type's driver is installed, and if not, what is missing. Returns nothing
// if this build has no such type.
static int is_installed(lua_State *L) {
  const struct device *device = device_find(luaL_checkstring(L, 1));
  if (!device) {
    return 0;
  }
  struct error error = {""};
  lua_pushboolean(L, !device->is_installed || device->is_installed(&error));
  lua_pushstring(L, error.text);
  return 2;
}

// Returns the devices of a type. If its driver is not installed, returns false and what is missing.
// If the driver fails to start, returns nil and the reason.
static int list_devices(lua_State *L) {
  const struct device *device = device_find(luaL_checkstring(L, 1));
  struct error error;
  int count;
  luaL_argcheck(L, device, 1, "no such device");
  if (device->is_installed && !device->is_installed(&error)) {
    return is_installed(L);
  }
  if (!device->count(&count, &error)) {
    return bind_push_nil_error(L, error.text);
  }
  lua_createtable(L, count, 0);
  for (int index = 0; index < count; index++) {
    struct device_description description = {0};
    if (!device->describe(index, &description, &error)) {
      return bind_push_nil_error(L, error.text);
    }
    lua_newtable(L);
    bind_set_text(L, "type", device->type);
    bind_set_number(L, "index", index);
    bind_set_text(L, "name", description.name);
    bind_set_number(L, "memory", (double)description.memory);
    bind_set_text(L, "uuid", *description.uuid ? description.uuid : NULL);
    bind_set_text(L, "pci", *description.pci ? description.pci : NULL);
    lua_rawseti(L, -2, index + 1);
  }
  return 1;
}

void bind_open_device(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"forget_default_device", forget_default_device},
      {"synchronize", synchronize},
      {"stream", stream},
      {"load_kernels", load_kernels},
      {"empty_cache", empty_cache},
      {"is_installed", is_installed},
      {"list_devices", list_devices},
      {0},
  };
  luaL_register(L, NULL, functions);
  bind_open_backend(L);
}
