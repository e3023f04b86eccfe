// t:sort(), which works on the CPU for every device.
#include <stdlib.h>

#include "bind/options.h"
#include "bind/tensor.h"

#define SIGN_BIT (UINT64_C(1) << 63)

struct entry {
  uint64_t key;
  size_t index;
};

// A number that has the element's place in the order. A NaN is the greatest, and both zeros are
// equal.
static uint64_t key_of(struct scalar element) {
  if (element.kind != SCALAR_REAL) {
    return element.kind == SCALAR_SIGNED ? element.bits ^ SIGN_BIT : element.bits;
  }
  uint64_t size;
  memcpy(&size, &(double){fabs(element.real)}, sizeof size);
  if (scalar_is_nan(element)) {
    return UINT64_MAX;
  }
  return element.real < 0 ? SIGN_BIT - size : SIGN_BIT + size;
}

static int compare_entries(const void *first, const void *second) {
  const struct entry *a = first;
  const struct entry *b = second;
  return (a->key != b->key ? a->key < b->key : a->index < b->index) ? -1 : 1;
}

static int sort(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "sort", 1);
  struct options options;
  options_read(L, 2, ALLOW(DIM) | ALLOW(DESCENDING), "sort", &options);
  struct layout layout = layout_with_rows(&tensor->layout, layout_rows(&tensor->layout));
  int dimension = options.at[OPTION_DIM]
                      ? bind_check_dimension(L, options.at[OPTION_DIM], tensor, "sort")
                      : layout.dimensions - 1;
  uint64_t flip =
      options_boolean(L, options.at[OPTION_DESCENDING], "sort", "descending") ? UINT64_MAX : 0;
  size_t length = layout.shape[dimension];
  size_t step = layout_span(&layout, dimension + 1, layout.dimensions);
  size_t size = dtype_size(layout.dtype);
  const struct tensor *source = bind_on_host(L, tensor, "sort");
  struct layout scratch = {DTYPE_U64, 2, {size_min(length, tensor->count), 2}};
  struct tensor *room = bind_push_tensor(L, &device_cpu, &scratch, "sort");
  struct entry *entries = (struct entry *)room->data;
  layout = tensor->layout;
  const struct tensor *values = bind_push_tensor(L, &device_cpu, &layout, "sort");
  layout.dtype = DTYPE_I64;
  const struct tensor *indices = bind_push_tensor(L, &device_cpu, &layout, "sort");
  for (size_t line = 0; line * length < tensor->count; line++) {
    size_t first = line / step * length * step + line % step;
    for (size_t i = 0; i < length; i++) {
      entries[i] = (struct entry){
          key_of(element_load(source->layout.dtype, source->data, first + i * step)) ^ flip, i};
    }
    qsort(entries, length, sizeof *entries, compare_entries);
    for (size_t i = 0; i < length; i++) {
      memcpy(values->data + (first + i * step) * size,
             source->data + (first + entries[i].index * step) * size, size);
      ((uint64_t *)indices->data)[first + i * step] = entries[i].index + 1;
    }
  }
  tensor_release(room);
  if (source != tensor) {
    bind_push_copy(L, values, tensor->storage->device, values->layout.dtype, "sort");
    bind_push_copy(L, indices, tensor->storage->device, DTYPE_I64, "sort");
  }
  return 2;
}

void bind_open_tensor_sort(lua_State *L) {
  bind_push_section(L, "tensor_methods");
  luaL_register(L, NULL, (luaL_Reg[]){{"sort", sort}, {0}});
}
