// What Lua needs to know about the machine, its devices and its backends.
#include <errno.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "backend/backend.h"
#include "base/clock.h"
#include "base/resources.h"
#include "bind/bind.h"
#include "core/kernels/kernels.h"
#include "device/device.h"
#include "host/interrupt.h"

static int push_nil_and(lua_State *L, const char *reason) {
  lua_pushnil(L);
  lua_pushstring(L, reason);
  return 2;
}

static int now(lua_State *L) {
  lua_pushnumber(L, (double)clock_now() / 1e9);
  return 1;
}

static int sleep_for(lua_State *L) {
  uint64_t deadline = clock_add(clock_now(), clock_from_seconds(luaL_checknumber(L, 1)));
  while (interrupt_poll(NULL, 0, deadline) < 0) {
    if (!interrupt_handle(L)) {
      return lua_error(L);
    }
  }
  return 0;
}

static int hostname(lua_State *L) {
  struct utsname system;
  lua_pushstring(L, uname(&system) == 0 ? system.nodename : "localhost");
  return 1;
}

static int is_terminal(lua_State *L) {
  lua_pushboolean(L, isatty((int)luaL_checkinteger(L, 1)));
  return 1;
}

static int real_path(lua_State *L) {
  char path[PATH_MAX];
  lua_pushstring(L, realpath(luaL_checkstring(L, 1), path));
  return 1;
}

static int set_variable(lua_State *L) {
  lua_pushboolean(L, setenv(luaL_checkstring(L, 1), luaL_checkstring(L, 2), 1) == 0);
  return 1;
}

static int random_id(lua_State *L) {
  uint64_t id;
  if (getrandom(&id, sizeof id, GRND_NONBLOCK) != sizeof id) {
    id = digest_add(clock_now(), (uint64_t)getpid());
  }
  char text[17];
  lua_pushlstring(L, text, text_format(text, sizeof text, "%016llx", (unsigned long long)id));
  return 1;
}

// Binds a TCP port, or any for 0, without listening. Gives its number, or nil and the reason.
static int probe_port(lua_State *L) {
  uint16_t port = htons((uint16_t)luaL_checkinteger(L, 1));
  union {
    struct sockaddr any;
    struct sockaddr_in four;
    struct sockaddr_in6 six;
  } address = {.six = {.sin6_family = AF_INET6, .sin6_port = port}};
  socklen_t length = sizeof address;
  int descriptor = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (descriptor >= 0) {
    setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
  } else {
    address.four = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = port};
    descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  }
  if (descriptor < 0) {
    return push_nil_and(L, strerror(errno));
  }
  // As servers do, so that the closing connections of an earlier job do not count.
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){port != 0}, sizeof(int));
  bool bound = bind(descriptor, &address.any, length) == 0 &&
               getsockname(descriptor, &address.any, &length) == 0;
  const char *reason = strerror(errno);
  close(descriptor);
  lua_pushinteger(L, ntohs(address.four.sin_port));
  return bound ? 1 : push_nil_and(L, reason);
}

static int allowed_cpus(lua_State *L) {
  int cpus[RESOURCES_CPU_LIMIT];
  int count = resources_allowed_cpus(cpus);
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushinteger(L, cpus[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

static int usable_cores(lua_State *L) {
  lua_pushinteger(L, resources_usable_cores());
  return 1;
}

// Gives the kernel set in use, and the list of those that this CPU can run.
static int kernel_sets(lua_State *L) {
  lua_pushstring(L, kernels_current()->name);
  lua_newtable(L);
  for (int i = 0; kernels_supported()[i]; i++) {
    lua_pushstring(L, kernels_supported()[i]->name);
    lua_rawseti(L, -2, i + 1);
  }
  return 2;
}

// Gives the devices of a type; nothing if this build has no such type; or nil and the reason.
static int list_devices(lua_State *L) {
  const struct device *device = device_find(luaL_checkstring(L, 1));
  struct problem problem;
  int count;
  if (!device || !device->count(&count, &problem)) {
    return device ? push_nil_and(L, problem.text) : 0;
  }
  lua_createtable(L, count, 0);
  for (int index = 0; index < count; index++) {
    struct device_description description;
    if (!device->describe(index, &description, &problem)) {
      return push_nil_and(L, problem.text);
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

// Gives whether a backend works, and its version or the reason; nothing if this build lacks it.
static int probe_backend(lua_State *L) {
  const struct backend *backend = backend_find(luaL_checkstring(L, 1));
  if (!backend) {
    return 0;
  }
  struct problem text;
  lua_pushboolean(L, backend->probe(&text));
  lua_pushstring(L, text.text);
  return 2;
}

static int backend_switches(lua_State *L) {
  const struct backend *backend = backend_find(luaL_checkstring(L, 1));
  lua_Integer size = luaL_checkinteger(L, 2);
  size_t bytes[BACKEND_SWITCH_LIMIT];
  struct problem problem;
  int count =
      backend && size > 0 && node_ensure(&problem) ? backend->switches((int)size, bytes) : 0;
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushnumber(L, (double)bytes[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

void bind_open_system(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"now", now},
      {"sleep", sleep_for},
      {"hostname", hostname},
      {"is_terminal", is_terminal},
      {"real_path", real_path},
      {"set_variable", set_variable},
      {"random_id", random_id},
      {"probe_port", probe_port},
      {"allowed_cpus", allowed_cpus},
      {"usable_cores", usable_cores},
      {"kernel_sets", kernel_sets},
      {"list_devices", list_devices},
      {"probe_backend", probe_backend},
      {"backend_switches", backend_switches},
      {0},
  };
  luaL_register(L, NULL, functions);
  bind_set_number(L, "node_rank_limit", NODE_RANK_LIMIT);
}
