// Reductions that a library lacks, made of the calls that it has.
#pragma once

#include "backend/operation.h"
#include "device/device.h"

// Whether a library has this reduction, with the results that we promise.
typedef bool compose_reduces(enum pattern pattern, enum dtype dtype, enum op op);

// A communicator whose calls have finished when they return.
struct composer {
  const struct device *device;
  int size, member;
  int divisor; // an average is the sum over this
  compose_reduces *reduces;
  void *context;
  // Every member has an output.
  bool (*run)(void *context, const struct operation *operation, struct error *error);
  bool (*exchange)(void *context, const char *input, char *output, const struct piece *pieces,
                   struct error *error);
};

// False for what the library can be given as it is.
bool compose_is_needed(compose_reduces *reduces, const struct operation *operation);
// Runs any operation. It blocks, and allocates up to its input's size.
bool compose_run(const struct composer *composer, const struct operation *operation,
                 struct error *error);
