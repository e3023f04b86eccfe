// The variables that make a program's Python processes load our module, which python/ holds.
#pragma once

#include "supervisor/rank.h"

// Prepares this node for ranks that are programs. The job runs just as well if that fails.
void python_setup_start(bool observes_stacks, bool observes_calls);

// Adds the rank's variables to a list of at least PYTHON_VARIABLE_LIMIT + 1 entries, which the
// caller frees. `python_path` is the value that PYTHONPATH would otherwise have, or NULL.
#define PYTHON_VARIABLE_LIMIT 3
void python_setup_rank(struct rank *rank, const char *python_path, char **variables);

// Appends what the rank has written to its TORCHELASTIC_ERROR_FILE, and closes that file.
void python_take_error_file(struct rank *rank, struct buffer *text);
