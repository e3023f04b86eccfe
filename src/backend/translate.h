// Translates a transfer into the calls that collective libraries have.
#pragma once

#include "backend/backend.h"

// Fills in `operation`. If the libraries lack the transfer's pattern, or its parts are uneven, the
// transfer becomes sends and receives between the operation's input and output. In that case this
// also fills in `pieces`, one for each member, and returns true.
bool translate_transfer(const struct transfer *transfer, int size, int member,
                        struct operation *operation, struct piece *pieces);
