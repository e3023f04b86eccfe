// Reads the table of options that is the last argument of a native function.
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
  X(ATOL, atol)                                                                                    \
  X(ALPHA, alpha)                                                                                  \
  X(DIM, dim)                                                                                      \
  X(DESCENDING, descending)                                                                        \
  X(TAG, tag)

enum option {
#define X(NAME, name) OPTION_##NAME,
  OPTIONS(X)
#undef X
      OPTION_COUNT
};

#define ALLOW(NAME) (1U << OPTION_##NAME)

// The stack index of each option's value, or 0 for an option that was not given.
struct options {
  int at[OPTION_COUNT];
};

// Reads the options table at `index`, which must be the last argument, and pushes the value of each
// option. `allowed` is a union of ALLOW(...).
void options_read(lua_State *L, int index, unsigned allowed, const char *call,
                  struct options *options);

// Returns false for an `index` of 0.
bool options_boolean(lua_State *L, int index, const char *call, const char *name);
enum op options_op(lua_State *L, int index, const char *call);
enum dtype options_dtype(lua_State *L, int index, const char *call);
// Returns the timeout at `index` in nanoseconds. A timeout of 0 becomes CLOCK_NEVER.
uint64_t options_timeout(lua_State *L, int index, const char *call);
