// What the stream backend needs from a vendor's collective library.
#pragma once

#include "backend/backend.h"
#include "backend/compose.h"
#include "device/accelerator.h"

#define STREAM_ID_BYTES 4108 // at most

// Any of these may block for as long as a peer is missing, except `check`.
struct stream_adapter {
  size_t id_bytes;
  compose_reduces *reduces; // NULL if it has all, and needs no output off the root
  bool (*new_id)(char *id, struct error *error);
  bool (*connect)(void **communicator, const char *id, int size, int member, struct error *error);
  bool (*enqueue)(void *communicator, const struct operation *operation, void *stream,
                  struct error *error);
  // Sends and receives all the pieces, one for each member, as one operation.
  bool (*exchange)(void *communicator, const char *input, char *output, const struct piece *pieces,
                   int size, void *stream, struct error *error);
  // False if the communicator has met an error by itself.
  bool (*check)(void *communicator, struct error *error);
  // Frees the communicator: in good order, or stopping what it has on the device if it can.
  void (*close)(void *communicator, bool abort);
};
