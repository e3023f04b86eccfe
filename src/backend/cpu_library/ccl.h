// Starting oneCCL.
#pragma once

#include "base/common.h"

// As it starts, oneCCL lists its variables on standard output, whatever its log level. This starts
// it where that goes nowhere, so no other thread may be writing.
bool ccl_begin(struct error *error);
