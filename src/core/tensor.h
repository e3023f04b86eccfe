// Tensors: a shape over contiguous memory on one device, which views share.
#pragma once

#include "device/device.h"

#define TENSOR_DIMENSION_LIMIT 8

struct layout {
  enum dtype dtype;
  int dimensions;
  size_t shape[TENSOR_DIMENSION_LIMIT];
};

// Only the script's thread changes the counts.
struct storage {
  const struct device *device;
  struct allocation allocation;
  bool borrowed; // somebody else frees the memory
  int references;
  int holds; // by calls that have not been waited for
};

struct tensor {
  struct storage *storage; // NULL before allocation and after release
  char *data;
  size_t count;
  struct layout layout;
};

// The number of elements, or false if their bytes would not fit an address space.
bool layout_count(const struct layout *layout, size_t *count);
// The length of dimension 1. A tensor without dimensions is one row.
size_t layout_rows(const struct layout *layout);
size_t layout_row_elements(const struct layout *layout);
struct layout layout_with_rows(const struct layout *layout, size_t rows);
bool layout_same_shape(const struct layout *a, const struct layout *b);

struct shape_text {
  char text[192];
};
// Like {2, 3}.
struct shape_text layout_shape_text(const struct layout *layout);

bool tensor_allocate(struct tensor *tensor, const struct device *device,
                     const struct layout *layout, struct error *error);
// Wraps memory that stays its owner's, with `storage` as the record of it.
void tensor_wrap(struct tensor *tensor, struct storage *storage, const struct device *device,
                 const struct layout *layout, void *data);
// Like tensor_wrap, with a record that tensor_release frees.
void tensor_borrow(struct tensor *tensor, const struct device *device, const struct layout *layout,
                   void *data);
// `view` shares the elements of `base` from `first` on.
void tensor_view(struct tensor *view, const struct tensor *base, const struct layout *layout,
                 size_t first);
void tensor_release(struct tensor *tensor);

static inline size_t tensor_bytes(const struct tensor *tensor) {
  return tensor->count * dtype_size(tensor->layout.dtype);
}

static inline bool tensor_overlaps(const struct tensor *a, const struct tensor *b) {
  return a->storage->device == b->storage->device &&
         (uintptr_t)a->data < (uintptr_t)b->data + tensor_bytes(b) &&
         (uintptr_t)b->data < (uintptr_t)a->data + tensor_bytes(a);
}

// Copies between any devices and dtypes. The counts must be equal.
bool tensor_copy(struct tensor *target, const struct tensor *source, struct error *error);
bool tensor_clone(struct tensor *clone, const struct tensor *source, struct error *error);

// Runs `computation` on `target` and, unless NULL, `source`, which is on the same device.
bool tensor_compute(struct tensor *target, const struct tensor *source,
                    struct computation computation, struct scalar *result, struct error *error);

// The bytes of all live tensors, which Lua's collector cannot see.
size_t tensor_live_bytes(void);
