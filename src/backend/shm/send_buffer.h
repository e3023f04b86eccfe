// A send buffer is the bytes that a member makes readable by the other members at a
// synchronisation. Bytes that do not fit in one synchronisation take several, which are called
// rounds.
#pragma once

#include "backend/backend.h"
#include "device/device.h"

// Memory outside the heap passes through two staging buffers of this size, which rounds use
// alternately.
#define SEND_ROUND_BYTES (256 * KIB)

// Flags of a gate line. With none of the first three, the bytes are in the line itself.
enum {
  SEND_BUFFERED = 1, // copied to the gate's buffer
  SEND_IN_HEAP = 2,  // read directly from the sender's heap
  SEND_STAGED = 4,   // this round's part is in a staging buffer
  SEND_MORE = 8,     // another round follows
  SEND_IN_PLACE = 16 // the bytes will be overwritten with the result
};
// Readers borrow such bytes from the sender's memory, so the bytes must stay until all have read
// them. That takes one more synchronisation at the end.
#define SEND_BORROWED (SEND_IN_HEAP | SEND_STAGED)

struct send_buffer {
  struct span bytes;
  size_t round;
  struct allocation staging;
};

// Between nodes nothing can be borrowed, so all bytes pass through the gate's buffers.
static inline size_t send_buffer_round_bytes(const struct gate *gate) {
  return gate->is_multi_node ? gate->buffer_bytes : SEND_ROUND_BYTES;
}

// Lets the node's other ranks open our heap.
void send_buffer_share_heap(void);

// Publishes the send buffer's current round, or fails the gate.
void send_buffer_publish(struct send_buffer *buffer, struct gate *gate, bool in_place,
                         const struct call *call);
void send_buffer_end(struct send_buffer *buffer);

struct range {
  size_t begin, end;
};

// `wanted` is a range in any member's send buffer. Returns the part of it that the latest round has
// made readable.
static inline struct range send_buffer_readable(const struct send_buffer *buffer,
                                                const struct gate *gate, struct range wanted) {
  size_t begin = buffer->round * send_buffer_round_bytes(gate);
  size_t end = gate->flags & SEND_MORE ? begin + send_buffer_round_bytes(gate) : SIZE_MAX;
  return (struct range){size_max(wanted.begin, begin), size_min(wanted.end, end)};
}

// The address of a readable range of another member's send buffer. If the range cannot be mapped,
// this fails the gate and returns NULL.
const char *send_buffer_locate(const struct send_buffer *buffer, struct gate *gate, int member,
                               struct range range);
// The same for any bytes in the heap of a member on this node.
const char *send_buffer_locate_in_heap(struct gate *gate, int member, uint64_t offset,
                                       size_t bytes);
