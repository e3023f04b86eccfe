// The library's communicator for one gate. communicator.c runs transfers on it, and
// communicator_end.c aborts and closes it.
#pragma once

#include "backend/blocking_call.h"
#include "backend/stream/adapter.h"

struct communicator {
  const struct stream_adapter *adapter;
  void *handle; // NULL once closed
  int size, member;
  bool is_connected;
  char id[STREAM_ID_BYTES];
  struct transfer id_transfer;
  void *own_stream;
  struct allocation scratch; // only for a benchmark

  // The connection or the transfer that the library is being given.
  struct blocking_call blocking_call;
  struct operation operation;
  struct piece *pieces;
  struct launch *launch;
  struct repetition repetition;
  bool exchanges;
  bool is_unchecked;
  void *stream;

  struct blocking_call end_call; // aborts or closes
  bool is_aborted;
  uint64_t abort_deadline;
  LIST_ENTRY(communicator) closing;
};

struct communicator *communicator_new(const struct stream_adapter *adapter, int size, int member);

// The first starts `blocking_call`, and the second offers it. After a transfer's call has ended,
// its launch has the event `finished` if anything may have reached the device.
void communicator_make_id(struct communicator *communicator);
void communicator_connect(struct communicator *communicator);
void communicator_enqueue(struct communicator *communicator, struct gate *gate,
                          const struct transfer *transfer);

// Begins to stop all of the communicator's work. It may be called again.
void communicator_abort(struct communicator *communicator);
// Whether the library and the device have let go of a transfer's tensors since that. If that
// outlasts the grace period, the process ends.
bool communicator_has_stopped(struct communicator *communicator, struct gate *gate,
                              const struct launch *launch);
// Frees the communicator in the background.
void communicator_close(void *communicator);
// Waits briefly for the communicators that are closing. Returns false if a thread is still inside
// the library.
bool communicator_finish_all(void);

// These surround each connection and launch, which must not run beside a communicator's closing.
void communicator_enter_library(void);
void communicator_leave_library(void);
