// What a collective library is asked to do. C++ includes this too.
#pragma once

#include "compute/dtype.h"

// A send is a broadcast from member 0 of a two-member gate.
enum pattern {
  PATTERN_BARRIER,
  PATTERN_ALL_REDUCE,
  PATTERN_REDUCE,
  PATTERN_BROADCAST,
  PATTERN_ALL_GATHER,
  PATTERN_GATHER,
  PATTERN_SCATTER,
  PATTERN_REDUCE_SCATTER,
  PATTERN_ALL_TO_ALL,
};

// What we exchange with one member when the parts are uneven. All fields are in bytes.
struct piece {
  size_t send_offset, send_bytes; // in our input
  size_t receive_offset, receive_bytes;
  size_t remote_offset; // where the part for us lies in that member's input
};

// One call of a library. Data that is moved without being reduced is counted in bytes, as u8.
struct operation {
  enum pattern pattern; // ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST or ALL_GATHER
  const void *input;
  void *output;
  size_t count; // the elements in each member's part
  enum dtype dtype;
  enum op op;
  int root;
};
