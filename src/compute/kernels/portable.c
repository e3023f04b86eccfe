// Reductions one element at a time: the definition that the vector kernels must match.
#include "compute/element.h"
#include "compute/kernels/kernels.h"

SPECIALISED void reduce_as(enum dtype dtype, enum op op, const struct reduction *reduction,
                           size_t begin, size_t end) {
  const void *const *inputs = reduction->inputs;
  int count = reduction->input_count;
  void *output = reduction->output;
  for (size_t i = begin / dtype_size(dtype); i < end / dtype_size(dtype); i++) {
    struct scalar total = element_load(dtype, inputs[0], i);
    for (int input = 1; input < count; input++) {
      total = element_combine(dtype, op, total, element_load(dtype, inputs[input], i));
    }
    element_store(dtype, output, i, element_finish(dtype, op, total, count));
  }
}

#include "compute/kernels/dispatch.h"

const struct kernels kernels_portable = {"portable", 1, reduce, NULL};
