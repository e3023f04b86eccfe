// Allocates, views, copies and frees tensors.
#include "core/tensor.h"

#include <stdatomic.h>
#include <stdlib.h>

#define BYTES_LIMIT ((size_t)1 << 62)

static atomic_size_t live_bytes;

size_t tensor_live_bytes(void) { return atomic_load_explicit(&live_bytes, memory_order_relaxed); }

bool layout_count(const struct layout *layout, size_t *count) {
  size_t bytes = dtype_size(layout->dtype); // as if each empty dimension had length 1
  *count = 1;
  for (int i = 0; i < layout->dimensions; i++) {
    if (__builtin_mul_overflow(bytes, size_max(layout->shape[i], 1), &bytes) ||
        bytes > BYTES_LIMIT) {
      return false;
    }
    *count *= layout->shape[i];
  }
  return true;
}

size_t layout_rows(const struct layout *layout) {
  return layout->dimensions > 0 ? layout->shape[0] : 1;
}

size_t layout_span(const struct layout *layout, int first, int end) {
  size_t elements = 1;
  for (int i = first; i < end; i++) {
    elements *= layout->shape[i];
  }
  return elements;
}

size_t layout_row_elements(const struct layout *layout) {
  return layout_span(layout, 1, layout->dimensions);
}

struct layout layout_without(const struct layout *layout, int dimension) {
  struct layout changed = *layout;
  changed.dimensions--;
  for (int i = dimension; i < changed.dimensions; i++) {
    changed.shape[i] = layout->shape[i + 1];
  }
  return changed;
}

struct layout layout_with_rows(const struct layout *layout, size_t rows) {
  struct layout changed = *layout;
  if (changed.dimensions == 0) {
    changed.dimensions = 1;
  }
  changed.shape[0] = rows;
  return changed;
}

bool layout_same_shape(const struct layout *a, const struct layout *b) {
  return a->dimensions == b->dimensions &&
         memcmp(a->shape, b->shape, (size_t)a->dimensions * sizeof a->shape[0]) == 0;
}

struct shape_text layout_shape_text(const struct layout *layout) {
  struct shape_text shape = {"{"};
  size_t at = 1;
  for (int i = 0; i < layout->dimensions; i++) {
    at += text_format(shape.text + at, sizeof shape.text - at, "%s%zu", i ? ", " : "",
                      layout->shape[i]);
  }
  text_format(shape.text + at, sizeof shape.text - at, "}");
  return shape;
}

static void initialise(struct tensor *tensor, struct storage *storage, const struct layout *layout,
                       char *data) {
  *tensor = (struct tensor){.storage = storage, .data = data, .layout = *layout};
  layout_count(layout, &tensor->count);
  storage->references++;
}

bool tensor_allocate(struct tensor *tensor, const struct device *device,
                     const struct layout *layout, struct error *error) {
  size_t count;
  if (!layout_count(layout, &count)) {
    return error_set(error, "a tensor of shape %s is too large for any memory",
                     layout_shape_text(layout).text);
  }
  size_t bytes = count * dtype_size(layout->dtype);
  struct allocation allocation;
  struct error cause;
  if (!device->allocate(&allocation, bytes, &cause)) {
    return error_set(error, "out of memory for a tensor of %s on %s: %s",
                     text_size((double)bytes).text, device->type, cause.text);
  }
  struct storage *storage = memory_zeroed(1, sizeof *storage);
  *storage = (struct storage){.device = device, .allocation = allocation};
  atomic_fetch_add_explicit(&live_bytes, bytes, memory_order_relaxed);
  initialise(tensor, storage, layout, allocation.data);
  return true;
}

void tensor_wrap(struct tensor *tensor, struct storage *storage, const struct device *device,
                 const struct layout *layout, void *data) {
  *storage = (struct storage){.device = device,
                              .allocation = {.data = data, .heap_offset = DEVICE_NOT_SHARED},
                              .borrowed = true};
  initialise(tensor, storage, layout, data);
}

void tensor_borrow(struct tensor *tensor, const struct device *device, const struct layout *layout,
                   void *data) {
  tensor_wrap(tensor, memory_zeroed(1, sizeof(struct storage)), device, layout, data);
}

void tensor_view(struct tensor *view, const struct tensor *base, const struct layout *layout,
                 size_t first) {
  initialise(view, base->storage, layout, base->data + first * dtype_size(layout->dtype));
}

void tensor_release(struct tensor *tensor) {
  struct storage *storage = tensor->storage;
  tensor->storage = NULL;
  if (!storage || --storage->references > 0) {
    return;
  }
  if (!storage->borrowed) {
    atomic_fetch_sub_explicit(&live_bytes, storage->allocation.bytes, memory_order_relaxed);
    storage->device->release(&storage->allocation);
  }
  free(storage);
}

// Copies between two tensors of the same dtype.
static bool copy_bytes(struct tensor *target, const struct tensor *source, struct error *error) {
  // NOLINTBEGIN(clang-analyzer-core.NullDereference): the analyzer assumes that error_set can
  // return true.
  const struct device *to = target->storage->device;
  const struct device *from = source->storage->device;
  // NOLINTEND(clang-analyzer-core.NullDereference)
  size_t bytes = tensor_bytes(source);
  if (to == from) {
    return to->copy(target->data, source->data, bytes, error);
  }
  if (from == &device_cpu) {
    return to->upload(target->data, source->data, bytes, error);
  }
  return from->download(target->data, source->data, bytes, error);
}

static bool clone_onto(struct tensor *clone, const struct device *device,
                       const struct tensor *source, struct error *error) {
  if (!tensor_allocate(clone, device, &source->layout, error)) {
    return false;
  }
  if (!copy_bytes(clone, source, error)) {
    tensor_release(clone);
    return false;
  }
  return true;
}

bool tensor_compute(struct tensor *target, const struct tensor *source,
                    struct computation computation, struct scalar *result, struct error *error) {
  const struct device *device = target->storage->device;
  struct tensor source_copy = {0};
  if (source) {
    bool identical = source->data == target->data && source->layout.dtype == target->layout.dtype;
    if (source->storage->device != device || (!identical && tensor_overlaps(target, source))) {
      if (!clone_onto(&source_copy, device, source, error)) {
        return false;
      }
      source = &source_copy;
    }
    computation.source = source->data;
    computation.source_dtype = source->layout.dtype;
  }
  computation.target = target->data;
  computation.dtype = target->layout.dtype;
  computation.count = target->count;
  bool done = device->compute(&computation, result, error);
  tensor_release(&source_copy);
  return done;
}

bool tensor_copy(struct tensor *target, const struct tensor *source, struct error *error) {
  bool may_overlap = target->storage->device == &device_cpu;
  if (target->layout.dtype == source->layout.dtype &&
      (may_overlap || !tensor_overlaps(target, source))) {
    return copy_bytes(target, source, error);
  }
  return tensor_compute(target, source, (struct computation){.kind = COMPUTE_CONVERT}, NULL, error);
}
