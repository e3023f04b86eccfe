// Composes the reductions that a library lacks from the calls that it has.
#pragma once

#include "backend/operation.h"
#include "device/device.h"

// Whether a library has this reduction, with the results that we promise.
typedef bool compose_reduces(enum pattern pattern, enum dtype dtype, enum op op);

// A communicator, as composing needs it: each of its calls has finished when it returns.
struct composer {
  const struct device *device;
  int size, member;
  int divisor; // an average is the sum over this
  compose_reduces *reduces;
  void *context;
  // Is always given an output, even on a member that is not the root of a reduce.
  bool (*run)(void *context, const struct operation *operation, struct error *error);
  bool (*exchange)(void *context, const char *input, char *output, const struct piece *pieces,
                   struct error *error);
};

// Returns false if the library can be given the operation as it is.
bool compose_is_needed(compose_reduces *reduces, const struct operation *operation);
// Whether the operation is a reduction in which each member sends a part to every other member.
bool compose_is_in_parts(compose_reduces *reduces, const struct operation *operation);
// Runs any operation, composed or not. It blocks, and allocates up to the size of its input.
bool compose_run(const struct composer *composer, const struct operation *operation,
                 struct error *error);
