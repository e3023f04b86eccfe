// Cycles in a directed graph.
#pragma once

#include <stddef.h>

// Returns the vertices to which edges lead from `vertex`, and stores their number in `count`.
// Vertices are numbered from 0.
typedef const int *graph_edges(int vertex, size_t *count);

// Calls `found` for each strongly connected component that has a cycle. Such a component is a
// largest set of vertices that all reach each other, or one vertex with an edge to itself.
void graph_find_cycles(int size, graph_edges *edges,
                       void (*found)(const int *vertices, size_t count));
