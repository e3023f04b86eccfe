// The library's communicator for one gate, and running a transfer on it.
#pragma once

#include <sys/queue.h>

#include "backend/blocking_call.h"
#include "backend/stream/adapter.h"

struct communicator {
  const struct stream_adapter *adapter;
  void *handle; // NULL until connected
  int size, member;
  char id[STREAM_ID_BYTES];
  struct transfer id_transfer;
  struct blocking_call blocking_call;
  // What is being enqueued. They are copies, which an abandoned errand may go on reading.
  struct operation operation;
  struct piece *pieces;
  size_t repeats;
  bool exchanges;
  bool has_stream; // while it is aborted: what is on the collective stream is ours
  void *stream;
  uint64_t sizes_seen[PATTERN_ALL_TO_ALL + 1]; // a bit for each power of two in size
  LIST_ENTRY(communicator) closing;
};

struct communicator *communicator_new(const struct stream_adapter *adapter, int size, int member);

// Both of these either finish, or leave `errand` running. Its outcome is theirs in both cases.
void communicator_connect(struct communicator *communicator);
void communicator_enqueue(struct communicator *communicator, const struct transfer *transfer);

// Stops all that it has on the device. If that outlasts the grace period, the process ends, since
// the device might still write to tensors.
void communicator_abort(struct communicator *communicator, bool has_stream);
// Frees it in the background. Takes NULL.
void communicator_close(void *communicator);
// Gives those that are closing a moment. False if a thread is still inside the library.
bool communicator_finish_all(void);
