// Sockets with abstract names, between processes of one user.
#pragma once

#include <stdbool.h>

// These return a descriptor, or -1 with errno set. Connecting never waits. It fails with EACCES if
// the listener belongs to another user.
int local_socket_listen(const char *name);
int local_socket_connect(const char *name);

bool local_socket_is_same_user(int descriptor);
