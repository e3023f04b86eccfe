// Opening a file that another process of this node has open: the control memory, the doorbell, or a
// rank's tensors. /proc is the quick way, but is closed between user namespaces and to a binary
// that cannot be read. The supervisor then passes the descriptor over a socket.
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct descriptor_request {
  pid_t pid;
  int descriptor;  // its number in that process
  bool is_deposit; // the descriptor comes with the request, and there is no answer
};

// `socket_name` may be empty. Returns a close-on-exec descriptor, or -1 with errno set.
int descriptor_client_open(const char *socket_name, pid_t pid, int descriptor, int mode);
// Lets the other ranks get one descriptor of this rank.
void descriptor_client_deposit(const char *socket_name, int descriptor);
