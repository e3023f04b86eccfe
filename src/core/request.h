// A request is one call on its way through the gate and the backend.
#pragma once

#include "core/group.h"
#include "core/tensor.h"

enum request_stage {
  STAGE_QUEUED,
  STAGE_IN_FLIGHT,
  STAGE_ATTACHING,
  STAGE_SIZE_EXCHANGE,
  STAGE_DATA
};

struct request {
  // The caller sets these, and keeps what they point to alive until the request is done.
  struct call call;
  bool receiving;
  bool is_from_any;
  struct group *group;
  struct call_queue *queue;
  const struct tensor *input; // NULL if this rank sends nothing
  // NULL if this rank receives nothing. An output without storage is allocated once its size is
  // known, with the dtype and the rows of its layout.
  struct tensor *output;
  const struct device *device; // where the data is; NULL if there is no data
  // The rows for and from each member, or NULL for equal parts. The size exchange fills in receive
  // rows that are REQUEST_UNKNOWN_ROWS.
  const size_t *send_rows;
  size_t *receive_rows;
  uint64_t timeout; // CLOCK_NEVER for none
  bool timeout_pauses;
  const struct repetition *repetition; // see struct transfer
  uint32_t log_location;               // the id of the script's line, if the gate has a log_stream

  enum request_stage stage;
  const struct backend *backend; // the backend that runs the current stage
  uint64_t waiting_since;        // 0 until the request first has to wait
  uint64_t ended;                // set only for queued requests, and only under --trace
  struct piece *pieces;
  void *sizes;                 // the data of the size exchange
  struct failure *failure;     // the outcome, for the caller to free
  const struct failure *cause; // why it was cancelled, if its peer must be told
  atomic_bool done;
  bool queued;
  bool is_async;
  bool is_cancelled;       // its backend is stopping
  bool is_orphan;          // nobody waits for it, so the engine frees it; see core/in_flight.h
  bool is_withdrawn;       // see request_withdraw
  uint32_t first_sync_seq; // the synchronisation at which a send matches its receive
  bool must_stop;          // the script is cancelling it
  uint64_t order;          // among this rank's calls on a device, from 1; otherwise 0
  uint64_t spreads_at;     // when a slow abort fails the other calls on the device
  uint64_t sequence;       // these two place a call that is in flight
  uint32_t sync_seq;
  struct launch launch;
  STAILQ_ENTRY(request) next;
  TAILQ_ENTRY(request) in_flight;
  struct transfer transfer; // must be last: request_clear does not clear it
};

#define REQUEST_UNKNOWN_ROWS SIZE_MAX

static inline void request_clear(struct request *request) {
  memset(request, 0, offsetof(struct request, transfer));
}

// Whether the request may use a library on a device's stream.
static inline bool request_is_on_stream(const struct request *request) {
  return request->group->backend->issue && request->device && request->device->accelerator;
}
// Tells that library's backend that the script makes the call now. It does nothing the second time.
void request_issue(struct request *request, bool is_alone);
uint64_t request_count_issued(void);
// Points the gate of the calls in flight at this request, unless it has been already.
void request_watch(struct request *request);

// Cancels a send or a receive that has not matched yet, so that the other end takes no notice of
// it. Returns true if the request has thereby ended. Otherwise it must be advanced, and may yet
// succeed.
bool request_withdraw(struct request *request);

// Does all that can be done without waiting. The request must be the first in its call queue.
enum progress request_advance(struct request *request);
