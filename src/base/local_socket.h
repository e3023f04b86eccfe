// Sockets with abstract names, between processes of one user.
#pragma once

#include <stdbool.h>

// These give a descriptor, or -1 with errno set. Connecting never waits, and fails with EACCES if
// another user listens there.
int local_socket_listen(const char *name);
int local_socket_connect(const char *name);

bool local_socket_is_same_user(int descriptor);
