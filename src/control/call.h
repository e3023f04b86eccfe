// The record of a collective call, on which all members must agree.
#pragma once

#include <string.h>

#include "base/common.h"
#include "compute/dtype.h"

#define CALL_NAMES(X)                                                                              \
  X(BARRIER, barrier)                                                                              \
  X(ALL_REDUCE, all_reduce)                                                                        \
  X(REDUCE, reduce)                                                                                \
  X(BROADCAST, broadcast)                                                                          \
  X(ALL_GATHER, all_gather)                                                                        \
  X(GATHER, gather)                                                                                \
  X(SCATTER, scatter)                                                                              \
  X(REDUCE_SCATTER, reduce_scatter)                                                                \
  X(ALL_TO_ALL, all_to_all)                                                                        \
  X(SCAN, scan)                                                                                    \
  X(EXSCAN, exscan)                                                                                \
  X(SEND, send)                                                                                    \
  X(BROADCAST_OBJECT, broadcast_object)                                                            \
  X(ALL_GATHER_OBJECT, all_gather_object)                                                          \
  X(GATHER_OBJECT, gather_object)                                                                  \
  X(SCATTER_OBJECT, scatter_object)                                                                \
  X(SEND_OBJECT, send_object)                                                                      \
  X(GUARD, guard)                                                                                  \
  X(SPLIT, split)                                                                                  \
  X(RESET, reset)                                                                                  \
  X(SHRINK, shrink)                                                                                \
  X(MONITORED_BARRIER, monitored_barrier)                                                          \
  X(INIT_PROCESS_GROUP, init_process_group)                                                        \
  X(NEW_GROUP, new_group)

enum call_name {
#define X(NAME, name) CALL_##NAME,
  CALL_NAMES(X)
#undef X
      CALL_NAME_COUNT
};

// Ends with NULL.
extern const char *const call_names[CALL_NAME_COUNT + 1];

// The calls of PyTorch programs may have element types and operations that distrun's tensors lack.
// These are numbered on from DTYPE_COUNT and OP_COUNT. Both functions return NULL after the last.
#define MORE_DTYPES(X) X(c64) X(c128) X(other)
#define MORE_OPS(X) X(band) X(bor) X(bxor)
const char *call_dtype_name(unsigned dtype);
const char *call_op_name(unsigned op);

// The sender of a receive that takes a message from any rank.
#define CALL_ANY_SENDER UINT32_MAX

// Records are compared as bytes, so each field that a call does not use must be zero. A receive has
// the same record as the send that it matches.
struct call {
  uint8_t name;
  uint8_t dtype;
  uint8_t op;
  uint8_t uneven : 1; // the call was given counts
  uint8_t on_accelerator : 7;
  int32_t root;   // for a send, the receiver
  uint64_t count; // of elements; if `uneven`, of the elements in one row
  union {
    uint64_t counts_digest; // set if every member knows all the counts
    struct {                // set for a send
      uint32_t sender, tag;
    };
  };
};

static inline bool call_equals(const struct call *a, const struct call *b) {
  return memcmp(a, b, sizeof *a) == 0; // NOLINT(bugprone-suspicious-memory-comparison): no padding
}

static inline bool call_is_send(const struct call *call) {
  return call->name == CALL_SEND || call->name == CALL_SEND_OBJECT;
}

// Whether the call makes a group of a PyTorch program.
static inline bool call_is_setup(const struct call *call) {
  return call->name == CALL_INIT_PROCESS_GROUP || call->name == CALL_NEW_GROUP;
}

struct call_text {
  char text[112];
};

// Returns a text like "all_reduce(1024 x f32, sum)". With `receiving`, it describes the record of a
// send as the matching receive.
struct call_text call_describe(const struct call *call, bool receiving);
