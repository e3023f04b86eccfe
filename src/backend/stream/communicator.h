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
  // The transfer that is being enqueued. These are copies, since an abandoned blocking call may go
  // on reading them.
  struct operation operation;
  struct piece *pieces;
  size_t repeats;
  bool exchanges;
  bool has_stream; // during an abort: the work on the collective stream is ours
  void *stream;
  // For each pattern, a bit for each power of two in size that has been enqueued.
  uint64_t sizes_seen[PATTERN_ALL_TO_ALL + 1];
  LIST_ENTRY(communicator) closing;
};

struct communicator *communicator_new(const struct stream_adapter *adapter, int size, int member);

// These two either finish at once or leave `blocking_call` running. In both cases `blocking_call`
// holds the outcome.
void communicator_connect(struct communicator *communicator);
void communicator_enqueue(struct communicator *communicator, const struct transfer *transfer);

// Stops all of the communicator's work on the device. If that outlasts the grace period, the
// process ends, since the device might still write to tensors.
void communicator_abort(struct communicator *communicator, bool has_stream);
// Frees the communicator in the background. Accepts NULL.
void communicator_close(void *communicator);
// Waits briefly for the communicators that are closing. Returns false if a thread is still inside
// the library.
bool communicator_finish_all(void);
