// The sockets under the links between ranks. Only rank_link.c uses them. None of them ever blocks.
#pragma once

#include "base/common.h"

// Listens on a free port of a numeric address. Returns the descriptor, or -1.
int rank_socket_listen(const char *address, int *port, struct error *error);
// Returns -1 if nobody is waiting.
int rank_socket_accept(int listener);
// Begins to connect. The descriptor becomes writable once that has succeeded or failed. Returns -1
// if it has failed at once.
int rank_socket_connect(const char *address, int port);
// Whether the other host has acknowledged all that has been written.
bool rank_socket_has_delivered(int descriptor);
// For how many nanoseconds the other host has acknowledged nothing.
uint64_t rank_socket_silent_for(int descriptor);
