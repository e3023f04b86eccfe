// A hierarchical all_reduce, in which each byte crosses the network once for each node and not once
// for each rank. It has three steps:
// 1. On each node, the first few members each reduce one slice of the node's inputs, which they
//    read in shared memory.
// 2. The members that have the same slice, one on each node, form a rail. The library reduces the
//    slice along the rail.
// 3. Every member copies the finished slices from the members of its node.
#pragma once

#include "backend/backend.h"

struct hierarchical_plan {
  int *local_members; // the gate's members on this node
  int local_count;
  int local_index; // our index in local_members
  int rails;       // the fewest members that any node has; 0 if a hierarchy would gain nothing
};

// Also allocates the list of our rail's members, which is empty if we have no slice.
void hierarchical_make_plan(struct hierarchical_plan *plan, const struct gate *gate, int **rail,
                            int *rail_size);

// The transfer that our rail runs in step 2.
struct transfer hierarchical_describe_slice(const struct hierarchical_plan *plan,
                                            const struct transfer *transfer);

// Puts the tensor's location in our next gate line. The two functions below must follow a
// synchronisation for which every member has done so. Both may fail the gate.
void hierarchical_share(struct gate *gate, struct span tensor);
// Step 1.
void hierarchical_reduce(const struct hierarchical_plan *plan, struct gate *gate,
                         const struct transfer *transfer);
// Step 3.
void hierarchical_collect(const struct hierarchical_plan *plan, struct gate *gate,
                          const struct transfer *transfer);
