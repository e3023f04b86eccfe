// The Lua modules that are compiled into the binary. The build generates their table.
#pragma once

#include <stddef.h>

// The chunk name of each module starts with this prefix. Errors and tracebacks use it to tell our
// frames from the user's.
#define MODULES_CHUNK_PREFIX "=[distrun] "

struct module {
  const char *name;
  const unsigned char *bytecode;
  size_t bytes;
};

// Sorted by name.
extern const struct module modules[];
extern const size_t module_count;
