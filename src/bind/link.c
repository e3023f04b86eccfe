// A blocking stream of frames: from a job's owner, or from a rank, to the supervisor.
#include "bind/link.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/local_socket.h"
#include "bind/interrupt.h"

#define READ_BYTES (64 * KIB)

static int metatable;

struct link_handle *bind_push_link(lua_State *L, int descriptor) {
  struct link_handle *link = bind_new(L, BIND_LINK, sizeof *link, metatable);
  link->descriptor = descriptor;
  return link;
}

struct link_handle *bind_check_link(lua_State *L) {
  struct link_handle *link = bind_test(L, 1, BIND_LINK, sizeof *link);
  if (!link) {
    bind_raise(L, "expected a link");
  }
  return link;
}

int bind_link_descriptor(lua_State *L, int index) {
  const struct link_handle *link = bind_test(L, index, BIND_LINK, sizeof *link);
  return link ? link->descriptor : -1;
}

static int open_link(lua_State *L) {
  int descriptor = (int)luaL_checkinteger(L, 1);
  if (lua_toboolean(L, 2)) { // the descriptor stays its owner's
    descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, 3);
  } else {
    (void)fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  }
  bind_push_link(L, descriptor);
  return 1;
}

// Gives a link to the supervisor that listens under an abstract name, or nil and the reason.
static int connect_link(lua_State *L) {
  int descriptor = local_socket_connect(luaL_checkstring(L, 1));
  if (descriptor < 0) {
    return bind_push_nil_and(L, strerror(errno));
  }
  bind_push_link(L, descriptor);
  return 1;
}

static bool send_all(const struct link_handle *link, const char *data, size_t length) {
  size_t sent = 0;
  for (ssize_t bytes = 0; sent < length && (bytes >= 0 || errno == EINTR);) {
    bytes = send(link->descriptor, data + sent, length - sent, MSG_NOSIGNAL);
    sent += bytes > 0 ? (size_t)bytes : 0;
  }
  return sent == length;
}

// link:write(bytes) and link:read(deadline) are for the protocols of other launchers.
static int write_bytes(lua_State *L) {
  size_t length;
  const char *bytes = luaL_checklstring(L, 2, &length);
  lua_pushboolean(L, send_all(bind_check_link(L), bytes, length));
  return 1;
}

// Adds up to `most` bytes to the reader. Gives NULL, or why it has not.
static const char *read_more(lua_State *L, struct link_handle *link, size_t most) {
  uint64_t deadline = clock_from_seconds(luaL_optnumber(L, 2, INFINITY));
  int ready = link->descriptor < 0
                  ? 1
                  : interrupt_poll(&(struct pollfd){link->descriptor, POLLIN, 0}, 1, deadline);
  if (ready <= 0) {
    if (!interrupt_handle(L)) {
      lua_error(L);
    }
    return ready ? "signal" : "timeout";
  }
  ssize_t bytes = read(link->descriptor, buffer_reserve(&link->reader.bytes, most), most);
  link->reader.bytes.length += bytes > 0 ? (size_t)bytes : 0;
  return bytes > 0 ? NULL : "closed";
}

static int read_bytes(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  const char *obstacle = read_more(L, link, READ_BYTES);
  if (obstacle) {
    return bind_push_nil_and(L, obstacle);
  }
  lua_pushlstring(L, link->reader.bytes.data, link->reader.bytes.length);
  link->reader.bytes.length = 0;
  return 1;
}

// link:send(type, fields) gives false if the other side has gone.
static int send_frame(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  struct buffer frame = {0};
  enum frame_type type = (enum frame_type)luaL_checkoption(L, 2, NULL, frame_type_names);
  luaL_checktype(L, 3, LUA_TTABLE);
  frame_begin(&frame, type);
  for (int i = 1; i <= (int)lua_objlen(L, 3); i++) {
    lua_rawgeti(L, 3, i);
    if (lua_isstring(L, -1)) {
      size_t length;
      const char *field = lua_tolstring(L, -1, &length);
      frame_add(&frame, field, length);
    } else {
      frame_add_number(&frame, lua_toboolean(L, -1));
    }
    lua_pop(L, 1);
  }
  if (link->reader.is_encrypted) {
    frame_encrypt(&frame, &link->reader.cipher);
  }
  lua_pushboolean(L, send_all(link, frame.data, frame.length));
  buffer_free(&frame);
  return 1;
}

static int push_frame(lua_State *L, struct frame *frame) {
  lua_pushstring(L, frame_type_names[frame->type]);
  lua_newtable(L);
  for (int i = 1; frame_has_field(frame); i++) {
    struct field field = frame_field(frame);
    lua_pushlstring(L, field.data, field.length);
    lua_rawseti(L, -2, i);
  }
  return 2;
}

// link:receive([deadline]) gives a type and its fields, or nil and "timeout", "signal" or "closed".
static int receive_frame(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  struct frame frame;
  enum frame_status status;
  while ((status = frame_read(&link->reader, &frame)) == FRAME_INCOMPLETE) {
    const char *obstacle = read_more(
        L, link,
        link->reads_exactly ? size_min(frame_missing(&link->reader), READ_BYTES) : READ_BYTES);
    if (obstacle) {
      return bind_push_nil_and(L, obstacle);
    }
  }
  return status == FRAME_READY ? push_frame(L, &frame) : bind_push_nil_and(L, "closed");
}

// wait_for_links(links, deadline) returns once one can be read, at the deadline, or after a signal.
static int wait_for_links(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  uint64_t deadline = clock_from_seconds(luaL_checknumber(L, 2));
  size_t count = lua_objlen(L, 1);
  struct pollfd *sources = lua_newuserdata(L, count * sizeof *sources);
  for (size_t i = 0; i < count; i++, lua_pop(L, 1)) {
    lua_rawgeti(L, 1, (int)i + 1);
    sources[i] = (struct pollfd){bind_link_descriptor(L, -1), POLLIN, 0};
  }
  interrupt_poll(sources, count, deadline);
  return interrupt_handle(L) ? 0 : lua_error(L);
}

static int close_link(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  if (link->descriptor >= 0) {
    close(link->descriptor);
  }
  buffer_free(&link->reader.bytes);
  *link = (struct link_handle){.tag = BIND_LINK, .descriptor = -1};
  return 0;
}

void bind_open_link(lua_State *L) {
  luaL_register(L, NULL,
                (luaL_Reg[]){{"open_link", open_link},
                             {"connect_link", connect_link},
                             {"wait_for_links", wait_for_links},
                             {0}});
  lua_newtable(L);
  luaL_register(L, NULL, (luaL_Reg[]){{"__gc", close_link}, {0}});
  bind_push_section(L, "__index");
  luaL_register(L, NULL,
                (luaL_Reg[]){{"send", send_frame},
                             {"receive", receive_frame},
                             {"write", write_bytes},
                             {"read", read_bytes},
                             {"close", close_link},
                             {0}});
  luaL_register(L, NULL, bind_network_methods);
  lua_pop(L, 1);
  metatable = luaL_ref(L, LUA_REGISTRYINDEX);
}
