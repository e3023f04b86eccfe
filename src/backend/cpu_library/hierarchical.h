// An all_reduce in layers. On each node, the first few members reduce one slice each of the node's
// inputs where they lie. Those with the same slice form a rail across the nodes, on which the
// library reduces it. Then every member copies the slices from its node. So each byte crosses the
// network once for each node, and not once for each rank.
#pragma once

#include "backend/backend.h"

struct layers {
  int *neighbours; // the gate's members on this node
  int neighbour_count;
  int own;   // our place among them
  int rails; // the fewest members that a node has; 0 if layers would gain nothing
};

// Also gives the members of our rail, which are none if we have no slice.
void layers_plan(struct layers *layers, const struct gate *gate, int **rail, int *rail_size);

// Both follow a synchronisation at which every member has offered its tensor, and may fail the
// gate.
void layers_offer(struct gate *gate, struct span tensor);
// Gives the transfer that our rail must run.
struct transfer layers_reduce(const struct layers *layers, struct gate *gate,
                              const struct transfer *transfer);
void layers_collect(const struct layers *layers, struct gate *gate,
                    const struct transfer *transfer);
