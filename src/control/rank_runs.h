// Lists of world ranks as runs: triples of a first rank, a step and a count. The members of most
// groups are one run, however many they are.
#pragma once

#include "base/message.h"

// Appends a rank to the runs in a buffer.
void rank_runs_append(struct buffer *runs, int rank);
// Appends a plain list of ranks, as ints. Returns false, and appends none, if the world lacks one.
bool rank_list_read(struct field list, struct buffer *ranks);
// Appends the ranks, as ints. Returns false if the runs name too many, or one that the world lacks.
bool rank_runs_expand(struct field runs, struct buffer *ranks);
