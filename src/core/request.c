// One call on its way: attach to the gate, agree on terms where a member cannot know the sizes by
// itself, and move the data.
#include "core/request.h"

#include <stdlib.h>

#include "backend/select.h"
#include "control/deadlock.h"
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
    [CALL_SEND] = PATTERN_BROADCAST,
    [CALL_BROADCAST_OBJECT] = PATTERN_ALL_GATHER, // to which only the root adds bytes
    [CALL_ALL_GATHER_OBJECT] = PATTERN_ALL_GATHER,
    [CALL_GATHER_OBJECT] = PATTERN_GATHER,
    [CALL_SCATTER_OBJECT] = PATTERN_ALL_TO_ALL,
    [CALL_SEND_OBJECT] = PATTERN_GATHER,
    [CALL_GUARD] = PATTERN_ALL_GATHER,
    [CALL_SPLIT] = PATTERN_ALL_GATHER,
    [CALL_RESET] = PATTERN_BARRIER,
    [CALL_SHRINK] = PATTERN_BARRIER,
};

static struct span span_of(const struct tensor *tensor) {
  if (!tensor) {
    return (struct span){0};
  }
  const struct allocation *allocation = &tensor->storage->allocation;
  uint64_t offset = allocation->heap_offset;
  offset += offset == DEVICE_NOT_SHARED ? 0 : (uint64_t)(tensor->data - allocation->data);
  return (struct span){tensor->data, tensor_bytes(tensor), offset};
}

static void start_data(struct request *request, const struct call *to_compare) {
  struct gate *gate = &request->queue->gate;
  struct transfer *transfer = &request->transfer;
  const struct call *call = &request->call;
  transfer->pattern = patterns[call->name];
  transfer->dtype = call->dtype;
  transfer->op = call->op;
  transfer->root = call_is_send(call) ? call->name == CALL_SEND_OBJECT : call->root;
  transfer->input = span_of(request->input);
  transfer->output = span_of(request->output);
  transfer->part = transfer->pattern == PATTERN_ALL_TO_ALL
                       ? transfer->input.bytes / (size_t)gate->size
                   : transfer->pattern >= PATTERN_SCATTER ? transfer->output.bytes
                                                          : transfer->input.bytes;
  if (request->receive_rows && !request->pieces) {
    size_exchange_lay_out_pieces(request);
  }
  transfer->pieces = request->pieces;
  transfer->call = to_compare;
  transfer->repeats = request->repeats;
  request->stage = STAGE_DATA;
  request->backend =
      backend_select(request->group->backend, gate, call->name, request->device, transfer);
  request->backend->start(gate, transfer);
}

static void start(struct request *request) {
  if (size_exchange_needed(&request->call)) {
    size_exchange_describe(request);
    request->stage = STAGE_SIZE_EXCHANGE;
    request->backend = backend_select_for_metadata();
    request->backend->start(&request->queue->gate, &request->transfer);
  } else {
    start_data(request, &request->call);
  }
}

static void free_plans(struct request *request) {
  if (request->pieces || request->terms) {
    free(request->pieces);
    free(request->terms);
    request->pieces = NULL;
    request->terms = NULL;
  }
}

// A failure sticks to a group's collectives. On a channel it costs only the send that it hit.
RARE static enum progress fail(struct request *request) {
  struct call_queue *queue = request->queue;
  if (queue->gate.failure->kind == FAILURE_TIMEOUT) {
    deadlock_note_timeout(queue->gate.failure, request->waiting_since);
  }
  if (request->stage >= STAGE_SIZE_EXCHANGE) {
    request->backend->cancel(&queue->gate, &request->transfer);
  }
  free_plans(request);
  // The peer may have given up on an earlier send just as that succeeded here.
  if (queue->is_channel && queue->gate.failure->sequence < queue->gate.sequence) {
    request->stage = STAGE_QUEUED;
  } else {
    request->failure = failure_copy(queue->gate.failure);
  }
  if (queue->is_channel) {
    group_renew_channel(queue);
  }
  return request->failure ? PROGRESS_DONE : PROGRESS_SOME;
}

static enum progress step(struct request *request) {
  struct gate *gate = &request->queue->gate;
  if (request->stage == STAGE_QUEUED) {
    const struct failure *stuck = request->group->collectives.gate.failure;
    if (stuck) { // the group refuses every call, sends included, until it is reset
      request->failure = failure_copy(stuck);
      return PROGRESS_DONE;
    }
    gate->sequence++;
    gate->call = request->call;
    gate->skips_gone = request->call.name == CALL_SHRINK;
    request->stage = STAGE_ATTACHING;
  }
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
  enum progress progress = request->backend->poll(gate, &request->transfer);
  progress = progress == PROGRESS_NONE && starts ? PROGRESS_SOME : progress;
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
  free_plans(request);
  return PROGRESS_DONE;
}

enum progress request_advance(struct request *request) {
  enum progress overall = PROGRESS_NONE;
  for (enum progress progress; overall != PROGRESS_DONE && (progress = step(request));) {
    overall = progress;
  }
  return overall;
}
