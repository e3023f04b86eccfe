// The side of a rank. supervisor/descriptor_server.c is the other.
#include "control/descriptor_client.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/common.h"
#include "base/local_socket.h"

int descriptor_client_open(const char *socket_name, pid_t pid, int descriptor, int mode) {
  char path[64];
  text_format(path, sizeof path, "/proc/%d/fd/%d", pid, descriptor);
  int opened = open(path, mode | O_CLOEXEC);
  if (opened >= 0 || !*socket_name) {
    return opened;
  }
  int error_number = errno;
  int server = local_socket_connect(socket_name);
  if (server >= 0) {
    struct descriptor_request request = {.pid = pid, .descriptor = descriptor};
    if (local_socket_send(server, &request, sizeof request, -1)) {
      local_socket_receive(server, &request, sizeof request, &opened);
    }
    close(server);
  }
  errno = error_number;
  return opened;
}

void descriptor_client_deposit(const char *socket_name, int descriptor) {
  int server = *socket_name && descriptor >= 0 ? local_socket_connect(socket_name) : -1;
  if (server >= 0) {
    struct descriptor_request request = {
        .pid = getpid(), .descriptor = descriptor, .is_deposit = true};
    local_socket_send(server, &request, sizeof request, descriptor);
    close(server);
  }
}
