// libpmix, which is the client of an external rank and the server of a supervisor.
#pragma once

#include <pmix.h>
#include <pmix_server.h>

#include "base/library.h"

// clang-format off
#define PMIX_FUNCTIONS(X)                                                                          \
  X(Init) X(Put) X(Commit) X(Fence) X(Get) X(Finalize) X(Error_string) X(server_init)              \
  X(server_register_nspace) X(server_register_client) X(server_setup_fork) X(server_finalize)
// clang-format on

extern struct pmix_functions {
#define X(name) __typeof__(PMIx_##name) *name; // NOLINT(bugprone-macro-parentheses)
  PMIX_FUNCTIONS(X)
#undef X
} pmix;

// Loading it fills in `pmix`.
extern struct library pmix_library;
