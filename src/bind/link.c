// A link as a Lua value: a socket on which messages are sent and received with blocking calls.
#include "bind/link.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/local_socket.h"
#include "bind/interrupt.h"
#include "bind/message.h"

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

// open_link(descriptor, [copies]) takes the descriptor over, or with `copies` a duplicate of it.
static int open_link(lua_State *L) {
  int descriptor = (int)luaL_checkinteger(L, 1);
  if (lua_toboolean(L, 2)) {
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
    return bind_push_nil_error(L, strerror(errno));
  }
  bind_push_link(L, descriptor);
  return 1;
}

static void note_error(struct link_handle *link, int error_number) {
  link->was_silent |=
      error_number == ETIMEDOUT || error_number == EHOSTUNREACH || error_number == ENETUNREACH;
}

static bool send_all(struct link_handle *link, const char *data, size_t length) {
  size_t sent = 0;
  for (ssize_t bytes = 0; sent < length && (bytes >= 0 || errno == EINTR);) {
    bytes = send(link->descriptor, data + sent, length - sent, MSG_NOSIGNAL);
    note_error(link, bytes < 0 ? errno : 0);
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

// Adds up to `most` bytes to the reader. Returns NULL, or the reason why no byte came.
static const char *read_more(lua_State *L, struct link_handle *link, size_t most) {
  uint64_t deadline = clock_from_seconds(luaL_optnumber(L, 2, INFINITY));
  int ready = 1; // on a closed link, read() fails at once
  if (link->descriptor >= 0) {
    ready = interrupt_poll(&(struct pollfd){link->descriptor, POLLIN, 0}, 1, deadline);
  }
  if (ready <= 0) {
    if (!interrupt_handle(L)) {
      lua_error(L);
    }
    return ready ? "signal" : "timeout";
  }
  ssize_t bytes = read(link->descriptor, buffer_reserve(&link->reader.bytes, most), most);
  note_error(link, bytes < 0 ? errno : 0);
  link->reader.bytes.length += bytes > 0 ? (size_t)bytes : 0;
  return bytes > 0 ? NULL : "closed";
}

static int read_bytes(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  const char *reason = read_more(L, link, READ_BYTES);
  if (reason) {
    return bind_push_nil_error(L, reason);
  }
  lua_pushlstring(L, link->reader.bytes.data, link->reader.bytes.length);
  link->reader.bytes.length = 0;
  return 1;
}

bool bind_link_send(struct link_handle *link, const union message *message) {
  struct buffer frame = {0};
  message_write(message, &frame);
  if (link->reader.is_encrypted) {
    frame_encrypt(&frame, &link->reader.cipher);
  }
  bool is_sent = send_all(link, frame.data, frame.length);
  buffer_free(&frame);
  return is_sent;
}

// link:send(kind, [fields]) gives false if the other side has gone.
static int send_message(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  union message message;
  bind_check_message(L, 2, &message);
  lua_pushboolean(L, bind_link_send(link, &message));
  return 1;
}

// link:receive([deadline]) gives a message, or nil and "timeout", "signal" or "closed".
static int receive_message(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  struct frame frame;
  enum frame_status status;
  while ((status = frame_read(&link->reader, &frame)) == FRAME_INCOMPLETE) {
    size_t most = READ_BYTES;
    if (link->is_connection) {
      most = size_min(frame_missing(&link->reader), READ_BYTES);
    }
    const char *reason = read_more(L, link, most);
    if (reason) {
      return bind_push_nil_error(L, reason);
    }
  }
  union message message;
  if (status != FRAME_READY || !message_read(frame, &message)) {
    return bind_push_nil_error(L, "closed");
  }
  if (bind_push_message(L, &message)) {
    return 1;
  }
  // A malformed value from another host closes the link. From our own supervisor it is our bug.
  return link->is_connection ? bind_push_nil_error(L, "closed") : lua_error(L);
}

// link:is_broken() gives whether the other side has gone and has left nothing to read. It takes no
// message off the link.
static int is_broken(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  char byte;
  ssize_t bytes = recv(link->descriptor, &byte, 1, MSG_PEEK | MSG_DONTWAIT);
  int error_number = bytes < 0 ? errno : 0;
  note_error(link, error_number);
  lua_pushboolean(L, bytes <= 0 && error_number != EAGAIN);
  return 1;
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
                (luaL_Reg[]){{"send", send_message},
                             {"receive", receive_message},
                             {"write", write_bytes},
                             {"read", read_bytes},
                             {"is_broken", is_broken},
                             {"close", close_link},
                             {0}});
  luaL_register(L, NULL, bind_network_methods);
  lua_pop(L, 1);
  metatable = luaL_ref(L, LUA_REGISTRYINDEX);
}
