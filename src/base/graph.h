// Cycles in a directed graph.
#pragma once

#include <stddef.h>

// Gives the vertices, from 0, to which edges lead from `vertex`.
typedef const int *graph_edges(int vertex, size_t *count);

// Calls `found` for each largest set of vertices that all reach each other through a cycle.
void graph_find_cycles(int size, graph_edges *edges,
                       void (*found)(const int *vertices, size_t count));
