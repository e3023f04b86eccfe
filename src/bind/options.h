// Reading the trailing options table of a native function.
#pragma once

#include "bind/bind.h"

#define OPTIONS(X)                                                                                 \
  X(OUT, out)                                                                                      \
  X(OP, op)                                                                                        \
  X(ROOT, root)                                                                                    \
  X(ASYNC, async)                                                                                  \
  X(TIMEOUT, timeout)                                                                              \
  X(COUNTS, counts)                                                                                \
  X(SEND_COUNTS, send_counts)                                                                      \
  X(RECV_COUNTS, recv_counts)                                                                      \
  X(DTYPE, dtype)                                                                                  \
  X(DEVICE, device)                                                                                \
  X(RTOL, rtol)                                                                                    \
  X(ATOL, atol)

enum option {
#define X(NAME, name) OPTION_##NAME,
  OPTIONS(X)
#undef X
      OPTION_COUNT
};

#define ALLOW(NAME) (1U << OPTION_##NAME)

// Where on the stack each option's value is; 0 for one that was not given.
struct options {
  int at[OPTION_COUNT];
};

// Reads the argument at `index`, which must be the last one, and pushes the values.
void options_read(lua_State *L, int index, unsigned allowed, const char *call,
                  struct options *options);

enum op options_op(lua_State *L, int index, const char *call);
enum dtype options_dtype(lua_State *L, int index, const char *call);
// In nanoseconds, with CLOCK_NEVER for 0.
uint64_t options_timeout(lua_State *L, int index, const char *call);
