// Links that listen, that cross a network, and that are encrypted.
//
// luv has TCP too, but its calls complete in callbacks of the one event loop, which belongs to the
// user's script. These calls block without running that loop, handle signals while they wait, and
// leave a plain descriptor that a supervisor can take over.
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/local_socket.h"
#include "base/process.h"
#include "bind/interrupt.h"
#include "bind/link.h"

#define HANDSHAKE_FRAME_LIMIT KIB
#define ADDRESS_LIMIT 64
// TCP keep-alive finds a dead peer while a link is idle between two jobs. During a job, the
// supervisors have a heartbeat of their own. These times hold until link:set_heartbeat is called.
#define IDLE_SECONDS 30
#define PROBE_SECONDS 10
#define PROBES 3
#define PROBES_PER_HEARTBEAT 20
#define LONGEST_HEARTBEAT_SECONDS 86400

static void set_option(int descriptor, int level, int name, int value) {
  (void)setsockopt(descriptor, level, name, &value, sizeof value);
}

// Pushes a listening link, or nil and the reason if the descriptor is -1.
static int push_listener(lua_State *L, int descriptor, const char *reason) {
  if (descriptor < 0) {
    return bind_push_nil_error(L, reason);
  }
  bind_push_link(L, descriptor);
  return 1;
}

static int push_connection(lua_State *L, int descriptor) {
  (void)fcntl(descriptor, F_SETFL, 0);
  set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, IDLE_SECONDS);
  set_option(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_SECONDS);
  set_option(descriptor, IPPROTO_TCP, TCP_KEEPCNT, PROBES);
  (void)setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){IDLE_SECONDS, 0},
                   sizeof(struct timeval));
  struct link_handle *link = bind_push_link(L, descriptor);
  link->is_connection = true;
  link->reader.limit = HANDSHAKE_FRAME_LIMIT;
  return 1;
}

// Returns NULL, and sets the reason, if the name does not resolve.
static struct addrinfo *resolve(const char *host, const char *port, const char **reason) {
  struct addrinfo *found;
  int error_number =
      getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
  *reason = error_number ? gai_strerror(error_number) : *reason;
  return error_number ? NULL : found;
}

static int open_socket(const struct addrinfo *address) {
  return socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

// Pushes the host and the port of one end, or two nils.
static void push_end(lua_State *L, int descriptor, bool is_own) {
  struct sockaddr_storage address = {0};
  struct sockaddr *any = (struct sockaddr *)&address;
  socklen_t length = sizeof address;
  char host[NI_MAXHOST];
  char port[NI_MAXSERV];
  bool is_known = (is_own ? getsockname(descriptor, any, &length)
                          : getpeername(descriptor, any, &length)) == 0 &&
                  any->sa_family != AF_UNIX &&
                  getnameinfo(any, length, host, sizeof host, port, sizeof port,
                              NI_NUMERICHOST | NI_NUMERICSERV) == 0;
  if (!is_known) {
    lua_pushnil(L);
    lua_pushnil(L);
    return;
  }
  bool is_mapped_ipv4 = strncmp(host, "::ffff:", 7) == 0;
  lua_pushstring(L, is_mapped_ipv4 ? host + 7 : host);
  lua_pushstring(L, port);
}

// listen(host, port) gives a link that accepts, or nil and the reason. "::" takes both families.
static int listen_at(lua_State *L) {
  const char *reason = "no address";
  struct addrinfo *found = resolve(luaL_checkstring(L, 1), luaL_checkstring(L, 2), &reason);
  int descriptor = -1;
  for (const struct addrinfo *each = found; each && descriptor < 0; each = each->ai_next) {
    descriptor = open_socket(each);
    set_option(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(descriptor, each->ai_addr, each->ai_addrlen) < 0 ||
        listen(descriptor, SOMAXCONN) < 0) {
      bool is_taken = errno == EADDRINUSE;
      reason = strerror(errno);
      close(descriptor);
      descriptor = -1;
      if (is_taken) {
        break;
      }
    }
  }
  if (found) {
    freeaddrinfo(found);
  }
  return push_listener(L, descriptor, reason);
}

static int listen_locally(lua_State *L) {
  int descriptor = local_socket_listen(luaL_checkstring(L, 1));
  return push_listener(L, descriptor, strerror(errno));
}

// link:accept() never waits, and gives nothing if nobody has connected. A local socket accepts only
// processes of our own user.
static int accept_link(lua_State *L) {
  process_raise_descriptor_limit();
  struct sockaddr_storage peer = {0};
  int descriptor = accept4(bind_check_link(L)->descriptor, (struct sockaddr *)&peer,
                           &(socklen_t){sizeof peer}, SOCK_CLOEXEC);
  if (descriptor >= 0 && peer.ss_family == AF_UNIX && !local_socket_is_same_user(descriptor)) {
    close(descriptor);
    return 0;
  }
  return descriptor < 0 ? 0 : push_connection(L, descriptor);
}

static size_t begin_connections(lua_State *L, struct pollfd *tries, const char **reason) {
  size_t count = 0;
  for (int i = 1; i <= (int)lua_objlen(L, 1); i++, lua_pop(L, 1)) {
    lua_rawgeti(L, 1, i);
    struct addrinfo *found = resolve(lua_tostring(L, -1), lua_tostring(L, 2), reason);
    for (const struct addrinfo *each = found; each && count < ADDRESS_LIMIT; each = each->ai_next) {
      int descriptor = open_socket(each);
      if (connect(descriptor, each->ai_addr, each->ai_addrlen) == 0 || errno == EINPROGRESS) {
        tries[count++] = (struct pollfd){descriptor, POLLOUT, 0};
      } else {
        *reason = strerror(errno);
        close(descriptor);
      }
    }
    if (found) {
      freeaddrinfo(found);
    }
  }
  return count;
}

// connect(hosts, port, deadline) tries all their addresses at once, and gives a link to the first
// that answers, or nil and the reason.
static int connect_to(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  luaL_checkstring(L, 2);
  uint64_t deadline = clock_from_seconds(luaL_checknumber(L, 3));
  const char *reason = "no address";
  struct pollfd tries[ADDRESS_LIMIT];
  size_t count = begin_connections(L, tries, &reason);
  int connected = -1;
  for (size_t left = count; left > 0 && connected < 0;) {
    if (interrupt_poll(tries, count, deadline) <= 0) {
      reason = "no answer";
      break;
    }
    for (size_t i = 0; i < count && connected < 0; i++) {
      int error_number = 0;
      if (tries[i].revents) {
        (void)getsockopt(tries[i].fd, SOL_SOCKET, SO_ERROR, &error_number,
                         &(socklen_t){sizeof error_number});
        reason = strerror(error_number);
        if (error_number) {
          close(tries[i].fd);
        } else {
          connected = tries[i].fd;
        }
        tries[i].fd = -1;
        left--;
      }
    }
  }
  for (size_t i = 0; i < count; i++) {
    close(tries[i].fd);
  }
  int results = connected < 0 ? bind_push_nil_error(L, reason) : push_connection(L, connected);
  return interrupt_handle(L) ? results : lua_error(L);
}

// link:set_heartbeat(seconds) has the kernel close the connection once the peer's host has been cut
// off for that long. The kernel counts whole seconds from the last answer, which may be one
// interval older than the cut. It answers for a process that is stopped, so Ctrl-Z does no harm.
static int set_heartbeat(lua_State *L) {
  int descriptor = bind_check_link(L)->descriptor;
  uint64_t heartbeat = size_min(clock_from_seconds(luaL_checknumber(L, 2)),
                                LONGEST_HEARTBEAT_SECONDS * CLOCK_SECOND);
  int seconds = (int)(size_round_up(heartbeat, CLOCK_SECOND) / CLOCK_SECOND);
  int interval = seconds > PROBES_PER_HEARTBEAT ? seconds / PROBES_PER_HEARTBEAT : 1;
  set_option(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  // This takes the place of the count of probes, and also covers data that is not acknowledged.
  set_option(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, (seconds + interval) * 1000);
  return 0;
}

// Gives whether the link has closed because its peer did not answer.
static int was_silent(lua_State *L) {
  lua_pushboolean(L, bind_check_link(L)->was_silent);
  return 1;
}

// Gives our host and port, and the peer's.
static int ends(lua_State *L) {
  int descriptor = bind_check_link(L)->descriptor;
  push_end(L, descriptor, true);
  push_end(L, descriptor, false);
  return 4;
}

static int offer_key(lua_State *L) {
  struct cipher_keys *keys = &bind_check_link(L)->keys;
  if (!cipher_make_keys(keys)) {
    bind_raise(L, "libsodium cannot start");
  }
  lua_pushlstring(L, (const char *)keys->public_key, sizeof keys->public_key);
  return 1;
}

// link:agree(key, secret, is_server) gives our proof and the peer's, or nothing for a bad key.
static int agree(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  size_t key_bytes;
  size_t secret_bytes;
  const char *key = luaL_optlstring(L, 2, "", &key_bytes);
  const char *secret = luaL_checklstring(L, 3, &secret_bytes);
  struct cipher_proofs proofs;
  if (key_bytes != CIPHER_KEY_BYTES ||
      !cipher_agree(&link->reader.cipher, &proofs, &link->keys, (const unsigned char *)key, secret,
                    secret_bytes, lua_toboolean(L, 4))) {
    return 0;
  }
  lua_pushlstring(L, (const char *)proofs.own, sizeof proofs.own);
  lua_pushlstring(L, (const char *)proofs.expected, sizeof proofs.expected);
  return 2;
}

static int start_encryption(lua_State *L) {
  struct link_handle *link = bind_check_link(L);
  link->reader.is_encrypted = true;
  link->reader.limit = 0;
  return 0;
}

// Gives what a child needs to take the link over: its descriptor and the state of its cipher.
static int export_link(lua_State *L) {
  const struct link_handle *link = bind_check_link(L);
  lua_pushinteger(L, link->descriptor);
  lua_pushlstring(L, (const char *)&link->reader.cipher, sizeof link->reader.cipher);
  return 2;
}

const luaL_Reg bind_network_methods[] = {
    {"accept", accept_link},
    {"set_heartbeat", set_heartbeat},
    {"was_silent", was_silent},
    {"ends", ends},
    {"offer_key", offer_key},
    {"agree", agree},
    {"start_encryption", start_encryption},
    {"export", export_link},
    {0},
};

void bind_open_network(lua_State *L) {
  luaL_register(
      L, NULL,
      (luaL_Reg[]){
          {"listen", listen_at}, {"listen_locally", listen_locally}, {"connect", connect_to}, {0}});
}
