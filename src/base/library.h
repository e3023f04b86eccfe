// Vendors' libraries, loaded at first use, so that one build runs on every machine.
#pragma once

#include <limits.h>

#include "base/common.h"

struct library_symbol {
  const char *name;
  void *pointer; // the address of the function pointer to fill
  bool optional;
};

// Entries for `places`: the directories of Python environments, whose packages bring libraries.
#define LIBRARY_ENVIRONMENTS "VIRTUAL_ENV", "CONDA_PREFIX"
#define LIBRARY_USER_DIRECTORIES "HOME/.local", "PATH/.."

struct library {
  const char *soname;
  const char *const *other_sonames; // tried before `soname`; may be NULL, and ends with NULL
  bool is_ours;                     // the library is a module that is installed with this binary
  // The library belongs with the launcher that has started this process, so a copy that is
  // installed beside the program of an ancestor process is preferred.
  bool prefers_launcher_copy;
  bool is_global;       // libraries that are loaded later see its symbols
  const char *variable; // if this environment variable names a file, no other file is tried
  // If the loader's own search fails, each of the `folders` is tried below each of the `places`.
  // Folders may have wildcards, and both lists end with NULL. A place is either "/a/path" or
  // "VARIABLE/a/suffix". The second form stands for each entry of a list like PATH, with the suffix
  // added.
  const char *const *directories;
  const char *const *folders;
  const struct library_symbol *symbols; // ends with a NULL name

  enum { LIBRARY_UNTRIED, LIBRARY_LOADED, LIBRARY_ABSENT, LIBRARY_BROKEN } state;
  char path[PATH_MAX];
  struct error error;
};

// Loads the library and fills in its symbols. Later calls repeat the result of the first call. This
// function is thread-safe.
bool library_load(struct library *library, struct error *error);
// Returns whether the library's file exists, even if it cannot be loaded.
bool library_is_installed(struct library *library, struct error *error);

// Pass these to a macro that lists functions as X(result, name, parameters, optional).
// LIBRARY_POINTER declares the members of a struct of function pointers. LIBRARY_SYMBOL makes the
// `symbols` that fill such a struct, which the macro LIBRARY_TABLE must name.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define LIBRARY_POINTER(result, name, parameters, optional) result(*name) parameters;
#define LIBRARY_SYMBOL(result, name, parameters, optional) {#name, &LIBRARY_TABLE.name, optional},
// NOLINTEND(bugprone-macro-parentheses)
