// From a transfer to what a collective library can do.
#pragma once

#include "backend/backend.h"

// Fills in `operation`. The patterns that the libraries lack, or that have uneven parts, become
// sends and receives between its input and output; then it fills in a piece for each member too,
// and returns true.
bool translate_transfer(const struct transfer *transfer, int size, int member,
                        struct operation *operation, struct piece *pieces);
