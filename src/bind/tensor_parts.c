// Views of a tensor, and copies of its parts along any dimension.
#include "bind/tensor.h"

static int push_view(lua_State *L, const struct tensor *base, const struct layout *layout,
                     size_t first) {
  tensor_view(bind_push_unallocated(L), base, layout, first);
  // The view shares the environment table, which keeps the owner of borrowed memory alive.
  lua_getfenv(L, 1);
  lua_setfenv(L, -2);
  return 1;
}

static int view(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "view", TENSOR_DIMENSION_LIMIT);
  if (lua_gettop(L) > 2) {
    bind_raise(L, "view: the shape goes in one list, like {2, 3}");
  }
  struct layout layout = {.dtype = tensor->layout.dtype};
  int inferred = -1;
  bind_check_shape(L, 2, &layout, &inferred, "view");
  size_t count;
  if (inferred >= 0 && layout_count(&layout, &count) && count > 0) {
    layout.shape[inferred] = tensor->count / count;
  }
  if (!layout_count(&layout, &count) || count != tensor->count) {
    bind_raise(L, "view: the shape %s does not fit %zu elements", layout_shape_text(&layout).text,
               tensor->count);
  }
  return push_view(L, tensor, &layout, 0);
}

static void run_copy(lua_State *L, const struct device *device, const struct rows *rows,
                     const char *call) {
  struct error error;
  if (rows->count > 0 && rows->width > 0 &&
      !(device->copy_rows ? device->copy_rows(rows, &error)
                          : device_copy_each_row(device, rows, &error))) {
    bind_raise(L, "%s: %s", call, error.text);
  }
}

// Describes a copy into `part`, from the `count` positions of a dimension that begin at `first`.
static struct rows locate_part(const struct tensor *whole, int dimension, size_t first,
                               size_t count, const struct tensor *part) {
  const struct layout *layout = &whole->layout;
  size_t step = layout_span(layout, dimension + 1, layout->dimensions) * dtype_size(layout->dtype);
  return (struct rows){.target = part->data,
                       .source = whole->data + first * step,
                       .count = layout_span(layout, 0, dimension),
                       .width = count * step,
                       .target_pitch = count * step,
                       .source_pitch = layout->shape[dimension] * step};
}

static int push_part(lua_State *L, const struct tensor *tensor, int dimension, size_t first,
                     size_t count, const struct layout *layout, const char *call) {
  if (dimension == 0) {
    return push_view(L, tensor, layout, first * layout_row_elements(&tensor->layout));
  }
  const struct device *device = tensor->storage->device;
  struct rows rows =
      locate_part(tensor, dimension, first, count, bind_push_tensor(L, device, layout, call));
  run_copy(L, device, &rows, call);
  return 1;
}

// It takes (dim, first, count), or (first, count) for rows.
static int narrow(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "narrow", 3);
  bool has_dimension = !lua_isnoneornil(L, 4);
  int dimension = has_dimension ? bind_check_dimension(L, 2, tensor, "narrow") : 0;
  struct layout layout = layout_with_rows(&tensor->layout, layout_rows(&tensor->layout));
  size_t length = layout.shape[dimension];
  size_t first = bind_check_whole(L, 2 + has_dimension, 1, length + 1, "narrow",
                                  has_dimension ? "the first index" : "the first row") -
                 1;
  size_t count = bind_check_whole(L, 3 + has_dimension, 0, length - first, "narrow", "the count");
  layout.shape[dimension] = count;
  return push_part(L, tensor, dimension, first, count, &layout, "narrow");
}

static int select_part(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "select", 2);
  int dimension = bind_check_dimension(L, 2, tensor, "select");
  size_t index =
      bind_check_whole(L, 3, 1, tensor->layout.shape[dimension], "select", "the index") - 1;
  struct layout layout = layout_without(&tensor->layout, dimension);
  return push_part(L, tensor, dimension, index, 1, &layout, "select");
}

// The part has the shape that narrow or select gives.
static int assign(lua_State *L) {
  const struct tensor *tensor = bind_check_self(L, "assign", 3);
  int dimension = bind_check_dimension(L, 2, tensor, "assign");
  const struct tensor *part = bind_check_tensor(L, 4, "assign", "the part");
  bool is_narrowed = part->layout.dimensions == tensor->layout.dimensions;
  size_t count = is_narrowed ? part->layout.shape[dimension] : 1;
  size_t length = tensor->layout.shape[dimension];
  struct layout across = layout_without(&tensor->layout, dimension);
  struct layout given = is_narrowed ? layout_without(&part->layout, dimension) : part->layout;
  if (!layout_same_shape(&across, &given) || count > length) {
    bind_raise(L, "assign: the shape %s is no part of %s along dimension %d",
               layout_shape_text(&part->layout).text, layout_shape_text(&tensor->layout).text,
               dimension + 1);
  }
  size_t first = bind_check_whole(L, 3, 1, length - count + 1, "assign", "the first index") - 1;
  const struct device *device = tensor->storage->device;
  if (part->storage->device != device || part->layout.dtype != tensor->layout.dtype ||
      tensor_overlaps(tensor, part)) {
    part = bind_push_copy(L, part, device, tensor->layout.dtype, "assign");
  }
  struct rows out = locate_part(tensor, dimension, first, count, part);
  run_copy(L, device,
           &(struct rows){(char *)out.source, out.target, out.count, out.width, out.source_pitch,
                          out.target_pitch},
           "assign");
  lua_settop(L, 1);
  return 1;
}

// Reads two arguments from `index` on: the first element of the first row, counted from 0, and the
// pitch. Checks that the rows fit in the tensor, and returns the address of the first row.
static char *check_rows(lua_State *L, int index, const struct tensor *tensor, size_t count,
                        size_t width, size_t *pitch_bytes) {
  size_t first = bind_check_whole(L, index, 0, tensor->count, "copy_rows", "the first element");
  size_t pitch = bind_check_whole(L, index + 1, 0, tensor->count, "copy_rows", "the pitch");
  size_t room = tensor->count - first;
  luaL_argcheck(L, width <= room && (pitch == 0 || count - 1 <= (room - width) / pitch), index,
                "the rows do not fit");
  *pitch_bytes = pitch * dtype_size(tensor->layout.dtype);
  return tensor->data + first * dtype_size(tensor->layout.dtype);
}

// copy_rows(count, width, target, first, pitch, source, first, pitch) copies `count` rows. A pitch
// is the distance from one row to the next. Widths, positions and pitches count elements.
static int copy_rows(lua_State *L) {
  const struct tensor *target = bind_check_tensor(L, 3, "copy_rows", "the target");
  const struct tensor *source = bind_check_tensor(L, 6, "copy_rows", "the source");
  const struct device *device = target->storage->device;
  luaL_argcheck(L,
                source->storage->device == device && source->layout.dtype == target->layout.dtype,
                6, "another device or dtype");
  size_t count = bind_check_whole(L, 1, 1, target->count, "copy_rows", "the count");
  size_t width = bind_check_whole(L, 2, 1, target->count, "copy_rows", "the width");
  struct rows rows = {.count = count, .width = width * dtype_size(target->layout.dtype)};
  rows.target = check_rows(L, 4, target, count, width, &rows.target_pitch);
  rows.source = check_rows(L, 7, source, count, width, &rows.source_pitch);
  run_copy(L, device, &rows, "copy");
  return 0;
}

void bind_open_tensor_parts(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"copy_rows", copy_rows}, {0}});
  bind_push_section(L, "tensor_methods");
  luaL_register(
      L, NULL,
      (luaL_Reg[]){
          {"view", view}, {"narrow", narrow}, {"select", select_part}, {"assign", assign}, {0}});
}
