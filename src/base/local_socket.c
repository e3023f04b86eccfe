// Sockets with abstract names. An abstract name has no file permissions, so each side checks the
// user of the other side.
#include "base/local_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/common.h"

union one_descriptor {
  struct cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
};

static struct ucred credentials_of_peer(int descriptor) {
  struct ucred peer = {.pid = -1, .uid = (uid_t)-1};
  (void)getsockopt(descriptor, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
  return peer;
}

bool local_socket_is_same_user(int descriptor) {
  bool is_same = credentials_of_peer(descriptor).uid == geteuid();
  if (!is_same) {
    errno = EACCES;
  }
  return is_same;
}

pid_t local_socket_peer(int descriptor) { return credentials_of_peer(descriptor).pid; }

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

bool local_socket_send(int descriptor, const void *data, size_t bytes, int passed) {
  union one_descriptor control = {.bytes = {0}};
  control.header = (struct cmsghdr){
      .cmsg_len = CMSG_LEN(sizeof passed), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  memcpy(CMSG_DATA(&control.header), &passed, sizeof passed);
  for (size_t done = 0; done < bytes;) {
    struct msghdr message = {.msg_iov = &(struct iovec){(char *)data + done, bytes - done},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = passed >= 0 && done == 0 ? sizeof control : 0};
    ssize_t sent = sendmsg(descriptor, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) {
      return false;
    }
    done += sent > 0 ? (size_t)sent : 0;
  }
  return true;
}

bool local_socket_receive(int descriptor, void *data, size_t bytes, int *passed) {
  if (passed) {
    *passed = -1;
  }
  for (size_t done = 0; done < bytes;) {
    union one_descriptor control = {.bytes = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){(char *)data + done, bytes - done},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = passed && *passed < 0 ? sizeof control : 0};
    ssize_t received = recvmsg(descriptor, &message, MSG_CMSG_CLOEXEC);
    if (received == 0) {
      errno = EPIPE;
    }
    if (received <= 0 && errno != EINTR) {
      return false;
    }
    if (passed && control.header.cmsg_type == SCM_RIGHTS) {
      memcpy(passed, CMSG_DATA(&control.header), sizeof *passed);
    }
    done += received > 0 ? (size_t)received : 0;
  }
  return true;
}
