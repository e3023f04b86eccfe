// What a vendor's collective library must provide to be a stream backend.
#pragma once

#include "backend/backend.h"
#include "backend/compose.h"
#include "device/accelerator.h"

#define STREAM_ID_BYTES 4108 // the largest id of any library

// Any of these may block for as long as a peer is missing, except `create`, `overlaps`, `check`,
// `suspects_peer` and `is_polling`.
struct stream_adapter {
  size_t id_bytes;
  // NULL if the library has every reduction of the common dtypes, and its reduce needs an output
  // only on the root.
  compose_reduces *reduces;
  // Optional. Whether operations of different communicators may be on different streams at once,
  // provided that all ranks launch them in one order.
  bool (*overlaps)(void);
  bool (*new_id)(char *id, struct error *error);
  void *(*create)(int size, int member);
  bool (*connect)(void *communicator, const char *id, struct error *error);
  bool (*enqueue)(void *communicator, const struct operation *operation, void *stream,
                  struct error *error);
  // Sends and receives all the pieces, one for each member, as one operation.
  bool (*exchange)(void *communicator, const char *input, char *output, const struct piece *pieces,
                   void *stream, struct error *error);
  // Returns false if the communicator has met an asynchronous error.
  bool (*check)(void *communicator, struct error *error);
  // Optional. Whether the latest error is of a kind that another member's death would cause.
  bool (*suspects_peer)(void *communicator);
  // Optional. Whether another thread is in a call in which the library answers that it is waiting.
  bool (*is_polling)(void *communicator);
  // Optional. Makes a call that another thread is blocked in return, if the library can.
  void (*interrupt)(void *communicator);
  // Frees the communicator, which need not have connected. With `abort`, it first stops the
  // communicator's work on the device, if the library can do that.
  void (*close)(void *communicator, bool abort);
};
