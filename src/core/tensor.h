// Tensors. A tensor is a shape over contiguous memory on one device. Its views share that memory.
#pragma once

#include "device/device.h"

#define TENSOR_DIMENSION_LIMIT 8

struct layout {
  enum dtype dtype;
  int dimensions;
  size_t shape[TENSOR_DIMENSION_LIMIT];
};

// The memory of a tensor and its views. Only the script's thread changes the two counts.
struct storage {
  const struct device *device;
  struct allocation allocation;
  bool borrowed;    // somebody else frees the memory
  int references;   // how many tensors use the memory
  int pending_uses; // how many uses there are by calls that the script has not waited for
};

struct tensor {
  struct storage *storage; // NULL before allocation and after release
  char *data;
  size_t count;
  struct layout layout;
};

// Stores the number of elements in `count`. Returns false if their bytes would not fit in an
// address space.
bool layout_count(const struct layout *layout, size_t *count);
// Returns the length of the first dimension. A tensor without dimensions has one row.
size_t layout_rows(const struct layout *layout);
size_t layout_row_elements(const struct layout *layout);
struct layout layout_with_rows(const struct layout *layout, size_t rows);
// The product of the lengths from dimension `first` up to, but without, `end`.
size_t layout_span(const struct layout *layout, int first, int end);
struct layout layout_without(const struct layout *layout, int dimension);
bool layout_same_shape(const struct layout *a, const struct layout *b);

struct shape_text {
  char text[192];
};
// Returns a text like "{2, 3}".
struct shape_text layout_shape_text(const struct layout *layout);

bool tensor_allocate(struct tensor *tensor, const struct device *device,
                     const struct layout *layout, struct error *error);
// Makes a tensor over memory that somebody else owns. The caller provides `storage`, and does not
// release the tensor.
void tensor_wrap(struct tensor *tensor, struct storage *storage, const struct device *device,
                 const struct layout *layout, void *data);
// Like tensor_wrap, but allocates the struct storage, which tensor_release frees.
void tensor_borrow(struct tensor *tensor, const struct device *device, const struct layout *layout,
                   void *data);
// Makes `view` share the elements of `base`, from the element `first` on.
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

// Runs `computation` on `target`, and on `source` unless that is NULL. A source that is on another
// device, or partly overlaps the target, is copied first.
bool tensor_compute(struct tensor *target, const struct tensor *source,
                    struct computation computation, struct scalar *result, struct error *error);

// Returns the total bytes of all live tensors. Lua's collector cannot see that memory.
size_t tensor_live_bytes(void);
