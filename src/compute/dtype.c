// The names of element types and reduction operations.
#include "compute/dtype.h"

#include <string.h>

const char *const dtype_names[DTYPE_COUNT + 1] = {"f32", "f64", "f16",  "bf16",    "i8",
                                                  "u8",  "i32", "u32",  "i64",     "u64",
                                                  "i16", "u16", "bool", "f8_e4m3", "f8_e5m2"};
const char *const op_names[OP_COUNT + 1] = {"sum", "prod", "min", "max", "avg"};

static const char *const torch_names[DTYPE_COUNT][2] = {
    {"float32", "float"},
    {"float64", "double"},
    {"float16", "half"},
    {"bfloat16"},
    {"int8"},
    {"uint8"},
    {"int32", "int"},
    {"uint32"},
    {"int64", "long"},
    {"uint64"},
    {"int16", "short"},
    {"uint16"},
    {"bool"},
    {"float8_e4m3fn"},
    {"float8_e5m2"},
};

enum dtype dtype_from_name(const char *name) {
  const char *bare = strncmp(name, "torch.", 6) == 0 ? name + 6 : name;
  int dtype = 0;
  for (; dtype < DTYPE_COUNT; dtype++) {
    const char *const *aliases = torch_names[dtype];
    if (strcmp(name, dtype_names[dtype]) == 0 || strcmp(bare, aliases[0]) == 0 ||
        (aliases[1] && strcmp(bare, aliases[1]) == 0)) {
      break;
    }
  }
  return (enum dtype)dtype;
}
