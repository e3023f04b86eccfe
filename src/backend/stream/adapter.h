// What a vendor's collective library must provide to be a stream backend.
#pragma once

#include "backend/backend.h"
#include "backend/compose.h"
#include "device/accelerator.h"

#define STREAM_ID_BYTES 4108 // the largest id of any library

// Any of these may block for as long as a peer is missing, except `check`.
struct stream_adapter {
  size_t id_bytes;
  // NULL if the library has every reduction, and its reduce needs an output only on the root.
  compose_reduces *reduces;
  bool (*new_id)(char *id, struct error *error);
  bool (*connect)(void **communicator, const char *id, int size, int member, struct error *error);
  bool (*enqueue)(void *communicator, const struct operation *operation, void *stream,
                  struct error *error);
  // Sends and receives all the pieces, one for each member, as one operation.
  bool (*exchange)(void *communicator, const char *input, char *output, const struct piece *pieces,
                   int size, void *stream, struct error *error);
  // Returns false if the communicator has met an asynchronous error.
  bool (*check)(void *communicator, struct error *error);
  // Frees the communicator. With `abort`, it first stops the communicator's work on the device, if
  // the library can do that.
  void (*close)(void *communicator, bool abort);
};
