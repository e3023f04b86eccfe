// How a member's bytes become readable by the others.
#include "backend/shm/send_buffer.h"

#include "backend/shm/window.h"
#include "device/cpu/heap.h"
#include "device/cpu/segment.h"

void offer_share_heap(void) {
  if (node.self->heap_descriptor != segment_descriptor()) {
    node.self->heap_descriptor = segment_descriptor();
  }
}

static void lend(struct gate *gate, uint64_t heap_offset) {
  offer_share_heap();
  memcpy(gate_next_payload(gate), &heap_offset, sizeof heap_offset);
}

static uint32_t stage(struct offer *offer, struct gate *gate, size_t done) {
  struct problem problem;
  if (!offer->staging.data && !heap_allocate(&offer->staging, 2 * OFFER_ROUND_BYTES, &problem)) {
    gate_fail_here(gate, FAILURE_BACKEND, problem.text);
    return 0;
  }
  size_t left = offer->bytes.bytes - done;
  size_t half = (gate->stamp & 1) * OFFER_ROUND_BYTES;
  memcpy(offer->staging.data + half, offer->bytes.data + done, size_min(left, OFFER_ROUND_BYTES));
  lend(gate, offer->staging.heap_offset + half);
  return OFFER_STAGED | (left > OFFER_ROUND_BYTES ? OFFER_MORE : 0);
}

RARE static uint32_t carry(struct gate *gate, const char *data, size_t left) {
  size_t bytes = size_min(left, gate->buffer_bytes);
  bool is_buffered = bytes > GATE_LINE_PAYLOAD;
  memcpy(is_buffered ? gate_next_buffer(gate) : gate_next_payload(gate), data, bytes);
  return (uint32_t)bytes << GATE_CARRIED_SHIFT | (is_buffered ? OFFER_BUFFERED : 0) |
         (left > bytes ? OFFER_MORE : 0);
}

void offer_publish(struct offer *offer, struct gate *gate, bool in_place, const struct call *call) {
  const struct span *span = &offer->bytes;
  size_t done = offer->round * offer_round_bytes(gate);
  bool in_heap = span->heap_offset != DEVICE_NOT_SHARED;
  uint32_t flags = 0;
  if (span->bytes <= done) {
    // Nothing is left to read.
  } else if (gate->spans) {
    flags = carry(gate, span->data + done, span->bytes - done);
  } else if (span->bytes <= GATE_LINE_PAYLOAD) {
    memcpy(gate_next_payload(gate), span->data, span->bytes);
  } else if (span->bytes <= gate->buffer_bytes) {
    memcpy(gate_next_buffer(gate), span->data, span->bytes);
    flags = OFFER_BUFFERED;
  } else if (in_heap) {
    lend(gate, span->heap_offset);
    flags = OFFER_IN_HEAP | (in_place ? OFFER_IN_PLACE : 0);
  } else if (!(flags = stage(offer, gate, done))) {
    return;
  }
  gate_publish(gate, flags, call);
}

void offer_end(struct offer *offer) {
  if (offer->staging.data) {
    heap_release(&offer->staging);
    offer->staging.data = NULL;
  }
}

const char *offer_locate(const struct offer *offer, struct gate *gate, int member,
                         struct range range) {
  const struct gate_line *line = gate_line(gate, member);
  if (!(line->flags & OFFER_BORROWED)) {
    size_t begin = range.begin - offer->round * offer_round_bytes(gate);
    return (line->flags & OFFER_BUFFERED ? gate_buffer(gate, member) : line->payload) + begin;
  }
  uint64_t offset;
  memcpy(&offset, line->payload, sizeof offset);
  offset += range.begin - (line->flags & OFFER_STAGED ? offer->round * OFFER_ROUND_BYTES : 0);
  return offer_locate_in_heap(gate, member, offset, range.end - range.begin);
}

const char *offer_locate_in_heap(struct gate *gate, int member, uint64_t offset, size_t bytes) {
  struct problem problem;
  const char *heap = window_open(gate->local_ranks[member], offset + bytes, &problem);
  if (!heap) {
    gate_fail_unless_died(gate, problem.text);
    return NULL;
  }
  return heap + offset;
}
