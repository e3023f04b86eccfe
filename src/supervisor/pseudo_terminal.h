// The pseudo-terminals that programs get for their output while the job's output is a terminal.
#pragma once

#include <stdbool.h>

// Opens one that passes all bytes unchanged. Our end comes first. Returns false if none is left.
bool pseudo_terminal_open(int ends[2]);
void pseudo_terminal_resize(int descriptor, int rows, int columns);
