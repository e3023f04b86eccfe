// An all_reduce in layers. On each node, the first few members reduce one slice each of the node's
// inputs where they lie. Those with the same slice form a rail across the nodes, on which the
// library reduces it. Then every member copies the slices from its node. So each byte crosses the
// network once for each node, and not once for each rank.
#pragma once

#include "backend/backend.h"

struct hierarchical_plan {
  int *local_members; // the gate's members on this node
  int local_count;
  int local_index; // our place among them
  int rails;       // the fewest members that a node has; 0 if layers would gain nothing
};

// Also gives the members of our rail, which are none if we have no slice.
void hierarchical_make_plan(struct hierarchical_plan *plan, const struct gate *gate, int **rail,
                            int *rail_size);

// Both follow a synchronisation at which every member has offered its tensor, and may fail the
// gate.
void hierarchical_share(struct gate *gate, struct span tensor);
// Gives the transfer that our rail must run.
struct transfer hierarchical_reduce(const struct hierarchical_plan *plan, struct gate *gate,
                                    const struct transfer *transfer);
void hierarchical_collect(const struct hierarchical_plan *plan, struct gate *gate,
                          const struct transfer *transfer);
