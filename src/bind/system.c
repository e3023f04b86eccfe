// What Lua needs to know about the machine.
//
// hostname, process_ids, is_terminal, real_path and set_variable repeat functions of luv on
// purpose. Every rank calls some of them while it starts, and a rank does not otherwise load luv.
// Loading luv takes about 0.8 million instructions (counted with callgrind), which would add 11% to
// the run of an empty script. It also makes an event loop, which keeps 6 descriptors open.
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/resources.h"
#include "bind/bind.h"
#include "bind/interrupt.h"
#include "bind/modules.h"
#include "compute/kernels/kernels.h"
#include "control/control.h"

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

// Gives the seconds since 1970, in whole milliseconds.
static int wall_time(lua_State *L) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  long milliseconds = now.tv_nsec / 1000000;
  lua_pushnumber(L, (double)now.tv_sec + (double)milliseconds / 1000);
  return 1;
}

static int hostname(lua_State *L) {
  struct utsname system;
  lua_pushstring(L, uname(&system) == 0 ? system.nodename : "localhost");
  return 1;
}

static int process_ids(lua_State *L) {
  lua_pushinteger(L, getpid());
  lua_pushnumber(L, geteuid());
  return 2;
}

static int is_terminal(lua_State *L) {
  lua_pushboolean(L, isatty((int)luaL_checkinteger(L, 1)));
  return 1;
}

// Gives the size of the terminal that standard output or error is, or nothing.
static int terminal_size(lua_State *L) {
  struct winsize size;
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) < 0 && ioctl(STDERR_FILENO, TIOCGWINSZ, &size) < 0) {
    return 0;
  }
  lua_newtable(L);
  bind_set_number(L, "rows", size.ws_row);
  bind_set_number(L, "columns", size.ws_col);
  return 1;
}

static int real_path(lua_State *L) {
  char path[PATH_MAX];
  lua_pushstring(L, realpath(luaL_checkstring(L, 1), path));
  return 1;
}

// set_variable(name, value) removes the variable if the value is false.
static int set_variable(lua_State *L) {
  const char *name = luaL_checkstring(L, 1);
  int result = lua_toboolean(L, 2) ? setenv(name, luaL_checkstring(L, 2), 1) : unsetenv(name);
  lua_pushboolean(L, result == 0);
  return 1;
}

static int push_hex(lua_State *L, uint64_t number) {
  char text[17];
  lua_pushlstring(L, text, text_format(text, sizeof text, "%016llx", (unsigned long long)number));
  return 1;
}

static int digest(lua_State *L) {
  size_t length;
  const char *bytes = luaL_checklstring(L, 1, &length);
  uint64_t sum = length;
  for (size_t at = 0; at < length; at += sizeof sum) {
    uint64_t word = 0;
    memcpy(&word, bytes + at, size_min(sizeof word, length - at));
    sum = digest_add(sum, word);
  }
  return push_hex(L, sum);
}

static int random_id(lua_State *L) {
  uint64_t id;
  if (getrandom(&id, sizeof id, GRND_NONBLOCK) != sizeof id) {
    id = digest_add(clock_now(), (uint64_t)getpid());
  }
  return push_hex(L, id);
}

// probe_port(port) binds a TCP port without listening on it, and closes it again. Port 0 means any
// free port. Returns the port's number, or nil and the reason.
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
    return bind_push_nil_error(L, strerror(errno));
  }
  // Servers set this option too. With it, the closing connections of an earlier job do not make the
  // port look busy.
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){port != 0}, sizeof(int));
  bool bound = bind(descriptor, &address.any, length) == 0 &&
               getsockname(descriptor, &address.any, &length) == 0;
  const char *reason = strerror(errno);
  close(descriptor);
  if (!bound) {
    return bind_push_nil_error(L, reason);
  }
  lua_pushinteger(L, ntohs(address.four.sin_port));
  return 1;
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

// Returns the name of the kernel set in use, and the list of the sets that this CPU can run.
static int kernel_sets(lua_State *L) {
  lua_pushstring(L, kernels_current()->name);
  lua_newtable(L);
  for (int i = 0; kernels_supported()[i]; i++) {
    lua_pushstring(L, kernels_supported()[i]->name);
    lua_rawseti(L, -2, i + 1);
  }
  return 2;
}

// open_unnamed(folder, mode) returns the descriptor of a new file that vanishes unless name_file
// gives it a name. Returns nil if the file system has no such files.
static int open_unnamed(lua_State *L) {
  int descriptor = open(luaL_checkstring(L, 1), O_TMPFILE | O_WRONLY | O_CLOEXEC,
                        (mode_t)luaL_checkinteger(L, 2));
  if (descriptor < 0) {
    lua_pushnil(L);
  } else {
    lua_pushinteger(L, descriptor);
  }
  return 1;
}

// name_file(descriptor, path) links a file from open_unnamed into its folder. Returns nil, or the
// text of the error.
static int name_file(lua_State *L) {
  const char *own = lua_pushfstring(L, "/proc/self/fd/%d", (int)luaL_checkinteger(L, 1));
  bool named = linkat(AT_FDCWD, own, AT_FDCWD, luaL_checkstring(L, 2), AT_SYMLINK_FOLLOW) == 0;
  lua_pushstring(L, named ? NULL : strerror(errno));
  return 1;
}

static int module_names(lua_State *L) {
  lua_createtable(L, (int)module_count, 0);
  for (size_t i = 0; i < module_count; i++) {
    lua_pushstring(L, modules[i].name);
    lua_rawseti(L, -2, (int)i + 1);
  }
  return 1;
}

void bind_open_system(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"now", now},
      {"sleep", sleep_for},
      {"wall_time", wall_time},
      {"hostname", hostname},
      {"process_ids", process_ids},
      {"is_terminal", is_terminal},
      {"terminal_size", terminal_size},
      {"real_path", real_path},
      {"open_unnamed", open_unnamed},
      {"name_file", name_file},
      {"set_variable", set_variable},
      {"random_id", random_id},
      {"digest", digest},
      {"probe_port", probe_port},
      {"allowed_cpus", allowed_cpus},
      {"usable_cores", usable_cores},
      {"kernel_sets", kernel_sets},
      {"module_names", module_names},
      {0},
  };
  luaL_register(L, NULL, functions);
  bind_set_number(L, "node_rank_limit", NODE_RANK_LIMIT);
}
