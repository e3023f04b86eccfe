// We call the Fortran interface, which every BLAS has. Its matrices are column-major, so it is
// given the transposed product: target' = right' x left'.
#include "device/cpu/blas.h"

#include "base/library.h"

// The last two parameters are the lengths of the first two, which Fortran passes unseen.
typedef void gemm_function(const char *, const char *, const int *, const int *, const int *,
                           const void *, const void *, const int *, const void *, const int *,
                           const void *, void *, const int *, size_t, size_t);

static gemm_function *sgemm, *dgemm;

static struct library library = {
    .soname = "libblas.so.3",
    .other_sonames = (const char *const[]){"libopenblas.so.0", "libflexiblas.so.3", NULL},
    .variable = "DISTRUN_BLAS_LIBRARY",
    .directories = (const char *const[]){LIBRARY_ENVIRONMENTS, NULL},
    .folders = (const char *const[]){"lib", NULL},
    .symbols = (const struct library_symbol[]){{"sgemm_", &sgemm}, {"dgemm_", &dgemm}, {0}}};

bool blas_multiply(const struct product *product, struct error *error) {
  struct error cause;
  if (!library_load(&library, &cause)) {
    return error_set(error, "it needs a BLAS, such as the package libopenblas0: %s", cause.text);
  }
  static const float singles[] = {0, 1};
  static const double doubles[] = {0, 1};
  bool is_single = product->dtype == DTYPE_F32;
  const void *zero = is_single ? (const void *)&singles[0] : &doubles[0];
  const void *one = is_single ? (const void *)&singles[1] : &doubles[1];
  (is_single ? sgemm : dgemm)("N", "N", &product->columns, &product->rows, &product->inner, one,
                              product->right, &product->columns, product->left, &product->inner,
                              zero, product->target, &product->columns, 1, 1);
  return true;
}
