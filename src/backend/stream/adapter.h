// What the stream backend needs from a vendor's collective library.
#pragma once

#include "backend/backend.h"
#include "device/device.h"

#define ADAPTER_ID_BYTES 128

// Any of these may block for as long as a peer is missing, except `check`.
struct adapter {
  const struct device *device;
  bool (*new_id)(char id[ADAPTER_ID_BYTES], struct problem *problem);
  bool (*connect)(void **communicator, const char id[ADAPTER_ID_BYTES], int size, int member,
                  struct problem *problem);
  bool (*enqueue)(void *communicator, const struct operation *operation, void *stream,
                  struct problem *problem);
  // Sends and receives all the pieces, one for each member, as one operation.
  bool (*exchange)(void *communicator, const char *input, char *output, const struct piece *pieces,
                   int size, void *stream, struct problem *problem);
  // False if the communicator has met an error by itself.
  bool (*check)(void *communicator, struct problem *problem);
  // Frees the communicator: in good order, or stopping what it has on the device.
  void (*close)(void *communicator, bool abort);
};
