// Takes one call through its stages: attach to the gate, exchange sizes if a member cannot know
// them by itself, and move the data.
#include "core/request.h"

#include <stdlib.h>

#include "backend/select.h"
#include "base/clock.h"
#include "control/call_log.h"
#include "control/deadlock.h"
#include "core/in_flight.h"
#include "core/match.h"
#include "core/size_exchange.h"

static const enum pattern patterns[CALL_NAME_COUNT] = {
    [CALL_BARRIER] = PATTERN_BARRIER,
    [CALL_ALL_REDUCE] = PATTERN_ALL_REDUCE,
    [CALL_REDUCE] = PATTERN_REDUCE,
    [CALL_BROADCAST] = PATTERN_BROADCAST,
    [CALL_ALL_GATHER] = PATTERN_ALL_GATHER,
    [CALL_GATHER] = PATTERN_GATHER,
    [CALL_SCATTER] = PATTERN_SCATTER,
    [CALL_REDUCE_SCATTER] = PATTERN_REDUCE_SCATTER,
    [CALL_ALL_TO_ALL] = PATTERN_ALL_TO_ALL,
    [CALL_SCAN] = PATTERN_ALL_GATHER,
    [CALL_EXSCAN] = PATTERN_ALL_GATHER,
    [CALL_SEND] = PATTERN_BROADCAST,
    [CALL_BROADCAST_OBJECT] = PATTERN_BROADCAST,
    [CALL_ALL_GATHER_OBJECT] = PATTERN_ALL_GATHER,
    [CALL_GATHER_OBJECT] = PATTERN_GATHER,
    [CALL_SCATTER_OBJECT] = PATTERN_ALL_TO_ALL,
    [CALL_SEND_OBJECT] = PATTERN_GATHER,
    [CALL_GUARD] = PATTERN_ALL_GATHER,
    [CALL_SPLIT] = PATTERN_ALL_GATHER,
    [CALL_RESET] = PATTERN_BARRIER,
    [CALL_SHRINK] = PATTERN_BARRIER,
};

static _Atomic uint64_t issued;

static struct span span_of(const struct tensor *tensor) {
  if (!tensor) {
    return (struct span){0};
  }
  const struct allocation *allocation = &tensor->storage->allocation;
  uint64_t offset = allocation->heap_offset;
  if (offset != DEVICE_NOT_SHARED) {
    offset += (uint64_t)(tensor->data - allocation->data);
  }
  return (struct span){tensor->data, tensor_bytes(tensor), offset};
}

// With checks behind, a call is logged once it has its number, so a call that a failed group
// refuses is not. Its end is logged only if it has failed, or has succeeded without all the other
// members.
static void log_event(const struct request *request, enum call_log_event event, uint8_t flags) {
  const struct gate *gate = &request->queue->gate;
  if (gate->log_stream) {
    call_log_write(&(struct call_record){.event = (uint8_t)event,
                                         .flags = flags,
                                         .stream = gate->log_stream,
                                         .location = request->log_location,
                                         .number = gate->sequence,
                                         .call = request->call});
  }
}

static void start_data(struct request *request, const struct call *to_compare) {
  struct gate *gate = &request->queue->gate;
  struct transfer *transfer = &request->transfer;
  const struct call *call = &request->call;
  transfer->pattern = patterns[call->name];
  transfer->dtype = call->dtype;
  transfer->op = call->op;
  // A send is a broadcast from member 0, the sender. An object's is a gather at member 1.
  transfer->root = call_is_send(call) ? call->name == CALL_SEND_OBJECT : call->root;
  transfer->input = span_of(request->input);
  transfer->output = span_of(request->output);
  if (transfer->pattern == PATTERN_ALL_TO_ALL) {
    transfer->part = transfer->input.bytes / (size_t)gate->size;
  } else if (transfer->pattern >= PATTERN_SCATTER) {
    transfer->part = transfer->output.bytes;
  } else {
    transfer->part = transfer->input.bytes;
  }
  if (request->receive_rows && !request->pieces) {
    size_exchange_lay_out_pieces(request);
  }
  transfer->pieces = transfer->pattern == PATTERN_BROADCAST ? NULL : request->pieces;
  transfer->is_encrypted = gate->is_multi_node && size_exchange_has_large_objects(request);
  transfer->call = to_compare;
  transfer->repetition = request->repetition;
  transfer->launch = &request->launch;
  request->stage = STAGE_DATA;
  request->backend =
      backend_select(request->group->backend, gate, call->name, request->device, transfer);
  request->backend->start(gate, transfer);
}

static void start(struct request *request) {
  request->first_sync_seq = request->queue->gate.sync_seq + 1;
  if (size_exchange_needed(&request->call)) {
    size_exchange_describe(request);
    request->stage = STAGE_SIZE_EXCHANGE;
    request->backend = backend_select_for_metadata();
    request->backend->start(&request->queue->gate, &request->transfer);
  } else {
    start_data(request, &request->call);
  }
}

static void free_sizes(struct request *request) {
  if (request->pieces || request->sizes) {
    free(request->pieces);
    free(request->sizes);
    request->pieces = NULL;
    request->sizes = NULL;
  }
}

static bool has_matched(const struct request *request) {
  const struct gate *gate = &request->queue->gate;
  return request->stage >= STAGE_SIZE_EXCHANGE &&
         gate_seq_reaches(gate->sync_seq - gate->waiting, request->first_sync_seq);
}

// Whether a channel's failure is not meant for this request, which then starts again. It may be
// that of an earlier send, which the peer gave up just as it succeeded here. The peer may have
// withdrawn. And a receive from any rank passes over the sends that were given up.
static bool outlives_failure(const struct request *request) {
  const struct gate *gate = &request->queue->gate;
  bool passes_over = request->is_from_any && !request->must_stop && !has_matched(request) &&
                     gate->failure->kind != FAILURE_BACKEND;
  return gate->is_channel &&
         (gate->failure->sequence < gate->sequence || gate->failure->is_withdrawn || passes_over);
}

static struct failure *new_withdrawal(const struct request *request) {
  struct failure *failure = gate_new_failure(&request->queue->gate, FAILURE_INTERRUPTED);
  failure->call = request->call;
  failure->is_withdrawn = true;
  failure_blame(failure, control.self->rank);
  error_set(&failure->detail, "its work was cancelled");
  return failure;
}

static void retire(struct request *request) {
  if (request->launch.is_issued && !request->launch.is_in_flight) {
    request->group->backend->retire(&request->launch);
  }
}

bool request_withdraw(struct request *request) {
  request->is_withdrawn = true;
  if (request->stage >= STAGE_SIZE_EXCHANGE) {
    if (!has_matched(request)) {
      gate_fail(&request->queue->gate, new_withdrawal(request));
    }
    return false;
  }
  request->queue->gate.sequence -= request->stage == STAGE_ATTACHING;
  request->failure = new_withdrawal(request);
  retire(request);
  return true;
}

// A failed collective makes its group fail all later calls. A failure on a channel affects only the
// send that it hit.
RARE static enum progress fail(struct request *request) {
  struct call_queue *queue = request->queue;
  bool has_started = request->stage >= STAGE_SIZE_EXCHANGE;
  if (request->order && !request->is_cancelled && !in_flight_may_cancel(request)) {
    return PROGRESS_NONE;
  }
  if (!request->is_cancelled && queue->gate.failure->kind == FAILURE_TIMEOUT) {
    deadlock_note_timeout(queue->gate.failure, request->waiting_since);
  }
  if (has_started && !request->is_cancelled) {
    request->backend->cancel(&queue->gate, &request->transfer);
    request->spreads_at = clock_add(clock_now(), control.shared->grace / 2);
  } else if (request->order && request->is_cancelled && clock_now() >= request->spreads_at) {
    // The abort may be waiting for another call on the device. Failing that is better than dying.
    request->spreads_at = CLOCK_NEVER;
    in_flight_fail_from(1, queue->gate.failure);
  }
  request->is_cancelled = has_started && request->backend->has_stopped &&
                          !request->backend->has_stopped(&queue->gate, &request->transfer);
  if (request->is_cancelled) {
    return PROGRESS_NONE;
  }
  free_sizes(request);
  log_event(request, LOG_END, LOG_FAILED);
  if (!outlives_failure(request)) {
    request->failure = failure_copy(queue->gate.failure);
  } else if (request->is_withdrawn) {
    request->failure = new_withdrawal(request);
  } else {
    request->stage = STAGE_QUEUED;
    if (request->is_from_any) {
      match_undo(request);
    }
  }
  if (queue->gate.is_channel) {
    gate_renew_channel(&queue->gate);
  }
  return request->failure ? PROGRESS_DONE : PROGRESS_SOME;
}

void request_watch(struct request *request) {
  if (request->stage == STAGE_IN_FLIGHT) {
    gate_watch_call(&request->queue->gate, request->sequence, request->sync_seq, &request->call);
    request->backend->watch(&request->queue->gate, &request->transfer);
    request->stage = STAGE_DATA;
  }
}

static enum progress step(struct request *request) {
  struct gate *gate = &request->queue->gate;
  if (request->stage == STAGE_QUEUED) {
    const struct failure *group_failure = request->group->collectives.gate.failure;
    // A failed group refuses every call, sends included, until it is reset.
    if (group_failure) {
      request->failure = failure_copy(group_failure);
      return PROGRESS_DONE;
    }
    if (request->queue->is_for_any) {
      return match_step(request);
    }
    gate->sequence++;
    gate->call = request->call;
    gate->skips_ended = request->call.name == CALL_SHRINK;
    request->stage = STAGE_ATTACHING;
    log_event(request, LOG_CALL, 0);
  }
  request_watch(request);
  if (gate->failure) {
    return fail(request);
  }
  bool starts = request->stage == STAGE_ATTACHING;
  if (starts) {
    if (!gate->area && !gate_attach(gate)) {
      return gate->failure ? PROGRESS_SOME : PROGRESS_NONE;
    }
    start(request);
  }
  if (request->order) {
    in_flight_pass_on_failure(request);
  }
  enum progress progress = request->backend->poll(gate, &request->transfer);
  if (progress == PROGRESS_NONE && starts) {
    progress = PROGRESS_SOME;
  }
  if (progress != PROGRESS_DONE) {
    return gate->failure ? PROGRESS_SOME : progress;
  }
  if (request->stage == STAGE_SIZE_EXCHANGE && size_exchange_finish(request)) {
    start_data(request, NULL);
    return PROGRESS_SOME;
  }
  if (gate->failure) {
    return PROGRESS_SOME;
  }
  free_sizes(request);
  if (gate->has_skipped && !request->launch.is_in_flight) {
    log_event(request, LOG_END, request->is_async ? 0 : LOG_COMMITS);
  }
  return PROGRESS_DONE;
}

// An output that is allocated later may be memory that later work on the main stream has used.
RARE void request_issue(struct request *request, bool is_alone) {
  if (!request->launch.is_issued) {
    request->launch =
        (struct launch){.is_issued = true,
                        .is_async = request->is_async,
                        .is_alone = is_alone,
                        .is_send = call_is_send(&request->call),
                        .has_inputs_marked = !request->output || request->output->storage};
    request->order = ++issued;
    request->group->backend->issue(&request->launch);
  }
}

uint64_t request_count_issued(void) { return issued; }

enum progress request_advance(struct request *request) {
  enum progress overall = PROGRESS_NONE;
  for (enum progress progress; overall != PROGRESS_DONE && (progress = step(request));) {
    overall = progress;
  }
  if (overall == PROGRESS_DONE) {
    retire(request);
  }
  return overall;
}
