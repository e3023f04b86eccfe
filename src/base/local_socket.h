// Sockets with abstract names, between processes of one user.
#pragma once

#include <stdbool.h>
#include <sys/types.h>

// These return a descriptor, or -1 with errno set. Connecting never waits. It fails with EACCES if
// the listener belongs to another user.
int local_socket_listen(const char *name);
int local_socket_connect(const char *name);

bool local_socket_is_same_user(int descriptor);
// The process at the other end, or -1.
pid_t local_socket_peer(int descriptor);

// Sends all of the bytes, and with them a copy of `passed` unless that is -1.
bool local_socket_send(int descriptor, const void *data, size_t bytes, int passed);
// Receives exactly that many bytes. `passed` may be NULL; else it gets a close-on-exec descriptor
// that has come with them, or -1. Returns false with errno set, which is EPIPE if the peer has
// closed.
bool local_socket_receive(int descriptor, void *data, size_t bytes, int *passed);
