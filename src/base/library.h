// Vendors' libraries, loaded at first use, so that one build runs on every machine.
#pragma once

#include <limits.h>

#include "base/common.h"

struct library_symbol {
  const char *name;
  void *pointer; // to the function pointer to fill
  bool optional;
};

struct library {
  const char *soname;
  const char *const *other_sonames; // optional; ends with NULL
  bool is_ours;                     // a module that is installed with this binary
  bool is_launchers;    // it belongs with the program that has started us, so its copy comes first
  bool is_global;       // later libraries see its symbols
  const char *variable; // names a file to load, and then no other is tried
  // After the loader's own search: folders to try, below each environment or toolkit that the
  // variables point to. They may have wildcards, and end with NULL.
  const char *const *folders;
  const struct library_symbol *symbols; // ends with a NULL name

  enum { LIBRARY_UNTRIED, LIBRARY_LOADED, LIBRARY_ABSENT, LIBRARY_BROKEN } state;
  char path[PATH_MAX];
  struct problem problem;
};

// Only the first call tries. Thread-safe.
bool library_load(struct library *library, struct problem *problem);
