// TCP sockets that never block, and what the kernel knows about their delivery.
#include "control/rank_socket.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/clock.h"

// Accepted sockets inherit TCP_NODELAY from their listener. On failure this sets errno.
static int open_socket(const char *address, int port, bool listens) {
  char service[8];
  text_format(service, sizeof service, "%d", port);
  struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  struct addrinfo *found;
  if (getaddrinfo(address, service, &hints, &found) != 0) {
    errno = EADDRNOTAVAIL;
    return -1;
  }
  int descriptor = socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  bool ok = descriptor >= 0 &&
            setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0;
  if (ok && listens) {
    ok = bind(descriptor, found->ai_addr, found->ai_addrlen) == 0 &&
         listen(descriptor, SOMAXCONN) == 0;
  } else if (ok) {
    ok = connect(descriptor, found->ai_addr, found->ai_addrlen) == 0 || errno == EINPROGRESS;
  }
  int error_number = errno;
  freeaddrinfo(found);
  if (!ok && descriptor >= 0) {
    close(descriptor);
  }
  errno = error_number;
  return ok ? descriptor : -1;
}

int rank_socket_listen(const char *address, int *port, struct error *error) {
  int descriptor = open_socket(address, 0, true);
  struct sockaddr_in6 bound = {0}; // The port lies at the same offset in an IPv4 address.
  if (descriptor < 0 ||
      getsockname(descriptor, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) < 0) {
    error_set(error, "cannot listen on %s for the other nodes: %s", address, strerror(errno));
    return -1;
  }
  *port = ntohs(bound.sin6_port);
  return descriptor;
}

int rank_socket_accept(int listener) {
  return accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}

int rank_socket_connect(const char *address, int port) { return open_socket(address, port, false); }

bool rank_socket_has_delivered(int descriptor) {
  int unacknowledged = 0;
  return ioctl(descriptor, SIOCOUTQ, &unacknowledged) < 0 || unacknowledged == 0;
}

uint64_t rank_socket_silent_for(int descriptor) {
  struct tcp_info info = {0};
  (void)getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
  return info.tcpi_last_ack_recv * CLOCK_MILLISECOND;
}
