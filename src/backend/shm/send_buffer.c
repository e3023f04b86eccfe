// Makes a member's bytes readable by the other members, in the cheapest way for their size.
#include "backend/shm/send_buffer.h"

#include "backend/shm/window.h"
#include "control/descriptor_client.h"
#include "device/cpu/heap.h"
#include "device/cpu/segment.h"

void send_buffer_share_heap(void) {
  if (control.self->heap_descriptor != segment_descriptor()) {
    descriptor_client_deposit(control.shared->descriptor_socket, segment_descriptor());
    control.self->heap_descriptor = segment_descriptor();
  }
}

static void share_heap_offset(struct gate *gate, uint64_t heap_offset) {
  send_buffer_share_heap();
  memcpy(gate_next_payload(gate), &heap_offset, sizeof heap_offset);
}

static uint32_t stage(struct send_buffer *buffer, struct gate *gate, size_t done) {
  struct error error;
  if (!buffer->staging.data && !heap_allocate(&buffer->staging, 2 * SEND_ROUND_BYTES, &error)) {
    gate_fail_here(gate, FAILURE_BACKEND, error.text);
    return 0;
  }
  size_t left = buffer->bytes.bytes - done;
  size_t half = (gate->sync_seq & 1) * SEND_ROUND_BYTES;
  memcpy(buffer->staging.data + half, buffer->bytes.data + done, size_min(left, SEND_ROUND_BYTES));
  share_heap_offset(gate, buffer->staging.heap_offset + half);
  return SEND_STAGED | (left > SEND_ROUND_BYTES ? SEND_MORE : 0);
}

RARE static uint32_t carry(struct gate *gate, const char *data, size_t left) {
  size_t bytes = size_min(left, gate->buffer_bytes);
  bool is_buffered = bytes > GATE_LINE_PAYLOAD;
  memcpy(is_buffered ? gate_next_buffer(gate) : gate_next_payload(gate), data, bytes);
  return (uint32_t)bytes << GATE_CARRIED_SHIFT | (is_buffered ? SEND_BUFFERED : 0) |
         (left > bytes ? SEND_MORE : 0);
}

void send_buffer_publish(struct send_buffer *buffer, struct gate *gate, bool in_place,
                         const struct call *call) {
  const struct span *span = &buffer->bytes;
  size_t done = buffer->round * send_buffer_round_bytes(gate);
  bool in_heap = span->heap_offset != DEVICE_NOT_SHARED;
  uint32_t flags = 0;
  if (span->bytes <= done) {
    // Nothing is left to read.
  } else if (gate->is_multi_node) {
    flags = carry(gate, span->data + done, span->bytes - done);
  } else if (span->bytes <= GATE_LINE_PAYLOAD) {
    memcpy(gate_next_payload(gate), span->data, span->bytes);
  } else if (span->bytes <= gate->buffer_bytes) {
    memcpy(gate_next_buffer(gate), span->data, span->bytes);
    flags = SEND_BUFFERED;
  } else if (in_heap) {
    share_heap_offset(gate, span->heap_offset);
    flags = SEND_IN_HEAP | (in_place ? SEND_IN_PLACE : 0);
  } else {
    flags = stage(buffer, gate, done);
    if (!flags) {
      return; // the gate has failed
    }
  }
  gate_publish(gate, flags, call);
}

void send_buffer_end(struct send_buffer *buffer) {
  if (buffer->staging.data) {
    heap_release(&buffer->staging);
    buffer->staging.data = NULL;
  }
}

const char *send_buffer_locate(const struct send_buffer *buffer, struct gate *gate, int member,
                               struct range range) {
  const struct gate_line *line = gate_line(gate, member);
  if (!(line->flags & SEND_BORROWED)) {
    size_t begin = range.begin - buffer->round * send_buffer_round_bytes(gate);
    return (line->flags & SEND_BUFFERED ? gate_buffer(gate, member) : line->payload) + begin;
  }
  uint64_t offset;
  memcpy(&offset, line->payload, sizeof offset);
  offset += range.begin - (line->flags & SEND_STAGED ? buffer->round * SEND_ROUND_BYTES : 0);
  return send_buffer_locate_in_heap(gate, member, offset, range.end - range.begin);
}

const char *send_buffer_locate_in_heap(struct gate *gate, int member, uint64_t offset,
                                       size_t bytes) {
  struct error error;
  const char *heap = window_open(gate->member_slots[member], offset + bytes, &error);
  if (!heap) {
    gate_fail_unless_died(gate, error.text);
    return NULL;
  }
  return heap + offset;
}
