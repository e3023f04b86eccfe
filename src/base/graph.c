// Tarjan's algorithm for strongly connected components. It does not recurse, because one path may
// hold every rank.
#include "base/graph.h"

#include <limits.h>
#include <stdlib.h>

#include "base/common.h"

#define FINISHED INT_MAX

struct visit {
  int order;      // when the vertex was first visited, from 1; FINISHED once its component is known
  int lowest;     // the lowest order that is known to be reachable from the vertex
  int parent;     // the vertex from which the search came, or -1
  int stacked_at; // the vertex's index in the stack
  bool loops;     // the vertex has an edge to itself
  size_t next_edge;
};

void graph_find_cycles(int size, graph_edges *edges,
                       void (*found)(const int *vertices, size_t count)) {
  struct visit *visits = memory_zeroed((size_t)size, sizeof *visits);
  int *stack = memory_zeroed((size_t)size, sizeof *stack);
  int height = 0;
  int visited = 0;
  for (int root = 0; root < size; root++) {
    if (visits[root].order) {
      continue;
    }
    int from = -1;
    int at = root;
    while (at >= 0) {
      struct visit *visit = &visits[at];
      if (!visit->order) {
        visited++;
        *visit = (struct visit){visited, visited, from, height};
        stack[height++] = at;
      }
      size_t count;
      const int *targets = edges(at, &count);
      if (visit->next_edge < count) {
        int to = targets[visit->next_edge++];
        visit->loops |= to == at;
        if (!visits[to].order) {
          from = at;
          at = to;
        } else if (visits[to].order < visit->lowest) {
          visit->lowest = visits[to].order;
        }
        continue;
      }
      if (visit->lowest == visit->order) {
        if (visit->loops || height - visit->stacked_at > 1) {
          found(stack + visit->stacked_at, (size_t)(height - visit->stacked_at));
        }
        while (height > visit->stacked_at) {
          visits[stack[--height]].order = FINISHED;
        }
      } else if (visit->lowest < visits[visit->parent].lowest) {
        visits[visit->parent].lowest = visit->lowest;
      }
      at = visit->parent;
    }
  }
  free(stack);
  free(visits);
}
