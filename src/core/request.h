// One call on its way through the gate and the backend.
#pragma once

#include "core/group.h"
#include "core/tensor.h"

enum request_stage { STAGE_QUEUED, STAGE_ATTACHING, STAGE_SIZE_EXCHANGE, STAGE_DATA };

struct request {
  // Set by the caller, who keeps what they point to alive until the request is done.
  struct call call;
  bool receiving;
  struct group *group;
  struct call_queue *queue;
  const struct tensor *input; // NULL where this rank gives nothing
  // NULL where it takes nothing. Without storage, it is allocated once its size is known, with the
  // dtype and the rows of its layout.
  struct tensor *output;
  const struct device *device; // of the data; NULL if there is none
  // For each member, or NULL for equal parts. Receive rows of REQUEST_UNKNOWN_ROWS are learned.
  const size_t *send_rows;
  size_t *receive_rows;
  uint64_t timeout; // CLOCK_NEVER for none
  bool timeout_pauses;
  size_t repeats; // see struct transfer

  enum request_stage stage;
  const struct backend *backend; // of that stage
  uint64_t waiting_since;        // 0 until it first has to wait
  uint64_t ended;                // set only for queued requests, and only under --trace
  struct piece *pieces;
  void *terms;
  struct failure *failure;     // the outcome, for the caller to free
  const struct failure *cause; // of its cancellation, if that is for its peer to hear
  atomic_bool done;
  bool queued;
  STAILQ_ENTRY(request) next;
  struct transfer transfer; // last, since it need not be cleared
};

#define REQUEST_UNKNOWN_ROWS SIZE_MAX

static inline void request_clear(struct request *request) {
  memset(request, 0, offsetof(struct request, transfer));
}

// Does all that can be done without waiting. The request must be the first of its lane.
enum progress request_advance(struct request *request);
