// Collectives that are made of a library's sends and receives. The functions that move data block.
#pragma once

#include "backend/cpu_library/adapter.h"

// Data that a member reduces or passes on travels in segments, so that the member works on one
// while the next is on its way.
#define POINT_TO_POINT_SEGMENT_BYTES (512 * KIB)
// With this much data for each member, the latency of a ring's many steps no longer matters.
#define POINT_TO_POINT_RING_BLOCK_BYTES (128 * KIB)

// Up to this size, the two members of an all_reduce swap their whole inputs.
#define POINT_TO_POINT_SWAP_BYTES (2 * POINT_TO_POINT_SEGMENT_BYTES)

struct point_to_point {
  const struct cpu_library_pairs *pairs;
  void *communicator;
  int size, member;
  // Large data passes round a ring, where each member has two peers and sends each byte once. Other
  // data takes a logarithmic number of steps. All members must choose alike.
  bool uses_ring;
  // Of all the messages. Members whose unchecked calls differ have different tags, and so wait for
  // the checker. Gloo would otherwise mix their data, or end the process over a message's size.
  uint64_t tag;
};

// Whether a ring is the better way to move `bytes`, which is the size of the whole result.
bool point_to_point_prefers_ring(enum pattern pattern, int size, size_t bytes);
// Sets the entry of each member with which this member may have messages in such a collective.
void point_to_point_mark_peers(const struct point_to_point *self, enum pattern pattern, int root,
                               bool *is_peer);

// These two are what adapter.h calls `run` and `exchange`.
bool point_to_point_run(const struct point_to_point *self, const struct operation *operation,
                        cpu_library_combine *combine, struct error *error);
bool point_to_point_exchange(const struct point_to_point *self, const char *input, char *output,
                             const struct piece *pieces, struct error *error);
// An all_gather of uneven parts, which lie in `output` in the order of the members and without
// gaps. Our own part must be there already.
bool point_to_point_all_gather(const struct point_to_point *self, char *output,
                               const struct piece *pieces, struct error *error);
