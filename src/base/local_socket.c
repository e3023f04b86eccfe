// Sockets with abstract names. An abstract name has no file permissions, so each side checks the
// user of the other side.
#include "base/local_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/common.h"

bool local_socket_is_same_user(int descriptor) {
  struct ucred peer;
  socklen_t length = sizeof peer;
  bool is_same =
      getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
  if (!is_same) {
    errno = EACCES;
  }
  return is_same;
}

static int open_socket(const char *name, bool listens) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  size_t length = text_format(address.sun_path + 1, sizeof address.sun_path - 1, "%s", name);
  socklen_t bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
  const struct sockaddr *any = (const struct sockaddr *)&address;
  int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (descriptor < 0) {
    return -1;
  }
  bool is_ready;
  if (listens) {
    is_ready = bind(descriptor, any, bytes) == 0 && listen(descriptor, SOMAXCONN) == 0;
  } else {
    is_ready = connect(descriptor, any, bytes) == 0 && local_socket_is_same_user(descriptor) &&
               fcntl(descriptor, F_SETFL, 0) == 0;
  }
  if (is_ready) {
    return descriptor;
  }
  int error_number = errno;
  close(descriptor);
  errno = error_number;
  return -1;
}

int local_socket_listen(const char *name) { return open_socket(name, true); }
int local_socket_connect(const char *name) { return open_socket(name, false); }
