// The Lua modules that are compiled into the binary. The build generates their table.
#pragma once

#include <stddef.h>

// Starts the chunk name of each, which is how errors and tracebacks tell our frames from a user's.
#define MODULES_CHUNK_PREFIX "=[distrun] "

struct module {
  const char *name;
  const unsigned char *bytecode;
  size_t bytes;
};

// Ends with a NULL name.
extern const struct module modules[];
