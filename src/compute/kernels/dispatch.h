// Defines `reduce`, which calls the including file's `reduce_as` with a constant dtype and op, so
// that the compiler makes one loop for each pair.
#pragma once

SPECIALISED void reduce_dtype(enum dtype dtype, const struct reduction *reduction, size_t begin,
                              size_t end) {
  switch (reduction->op) {
  case OP_SUM:
    reduce_as(dtype, OP_SUM, reduction, begin, end);
    break;
  case OP_PROD:
    reduce_as(dtype, OP_PROD, reduction, begin, end);
    break;
  case OP_MIN:
    reduce_as(dtype, OP_MIN, reduction, begin, end);
    break;
  case OP_MAX:
    reduce_as(dtype, OP_MAX, reduction, begin, end);
    break;
  default:
    if (dtype_is_real(dtype)) {
      reduce_as(dtype, OP_AVG, reduction, begin, end);
    }
  }
}

#define X(NAME)                                                                                    \
  static void reduce_##NAME(const struct reduction *reduction, size_t begin, size_t end) {         \
    reduce_dtype(DTYPE_##NAME, reduction, begin, end);                                             \
  }
DTYPES(X)
#undef X

static void reduce(const struct reduction *reduction, size_t begin, size_t end) {
  static void (*const by_dtype[])(const struct reduction *, size_t, size_t) = {
#define X(NAME) [DTYPE_##NAME] = reduce_##NAME,
    DTYPES(X)
#undef X
  };
  by_dtype[reduction->dtype](reduction, begin, end);
}
