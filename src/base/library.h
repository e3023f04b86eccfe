// Vendors' libraries, loaded at first use, so that one build runs on every machine.
#pragma once

#include <limits.h>

#include "base/common.h"

struct library_symbol {
  const char *name;
  void *pointer; // to the function pointer to fill
  bool optional;
};

// Where Python environments are, whose packages bring libraries.
#define LIBRARY_ENVIRONMENTS "VIRTUAL_ENV", "CONDA_PREFIX"
#define LIBRARY_USERS_PLACES "HOME/.local", "PATH/.."

struct library {
  const char *soname;
  const char *const *other_sonames; // optional; ends with NULL
  bool is_ours;                     // a module that is installed with this binary
  bool is_launchers;    // it belongs with the program that has started us, so its copy comes first
  bool is_global;       // later libraries see its symbols
  const char *variable; // names a file to load, and then no other is tried
  // After the loader's own search: each of the folders below each of the places. Folders may have
  // wildcards, and both lists end with NULL. A place is "/a/path", or "VARIABLE/a/suffix" for each
  // entry of a list like PATH.
  const char *const *places;
  const char *const *folders;
  const struct library_symbol *symbols; // ends with a NULL name

  enum { LIBRARY_UNTRIED, LIBRARY_LOADED, LIBRARY_ABSENT, LIBRARY_BROKEN } state;
  char path[PATH_MAX];
  struct error error;
};

// Only the first call tries. Thread-safe.
bool library_load(struct library *library, struct error *error);
// Whether its file is there at all, even if it is of no use.
bool library_is_installed(struct library *library, struct error *error);

// For a macro that lists functions as X(result, name, parameters, optional): the members of a
// struct of pointers, and the symbols that fill the one that LIBRARY_TABLE names.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define LIBRARY_POINTER(result, name, parameters, optional) result(*name) parameters;
#define LIBRARY_SYMBOL(result, name, parameters, optional) {#name, &LIBRARY_TABLE.name, optional},
// NOLINTEND(bugprone-macro-parentheses)
