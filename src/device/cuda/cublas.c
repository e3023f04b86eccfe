// cuBLAS is column-major, so it is given the transposed product: target' = right' x left'.
#include "device/cuda/cublas.h"

#include "base/library.h"
#include "device/accelerator.h"
#include "device/cuda/cublas_api.h"

static struct { CUBLAS_FUNCTIONS(LIBRARY_POINTER) } cublas;

#define LIBRARY_TABLE cublas
static const struct library_symbol symbols[] = {CUBLAS_FUNCTIONS(LIBRARY_SYMBOL){0}};

// A later version needs a later driver, so the oldest current one comes first.
static struct library versions[] = {
    {.soname = "libcublas.so.12"}, {.soname = "libcublas.so.13"}, {.soname = "libcublas.so.11"}};

static bool load(struct error *error) {
  static const char *const directories[] = {LIBRARY_ENVIRONMENTS, "CUDA_HOME",
                                            "CUDA_PATH",          LIBRARY_USER_DIRECTORIES,
                                            "/usr/local/cuda",    NULL};
  static const char *const folders[] = {"lib", "lib64", "lib/python3*/*-packages/nvidia/cu*/lib",
                                        NULL};
  for (size_t i = 0; i < LENGTH(versions); i++) {
    versions[i].variable = "DISTRUN_CUBLAS_LIBRARY";
    versions[i].directories = directories;
    versions[i].folders = folders;
    versions[i].symbols = symbols;
    if (library_load(&versions[i], error)) {
      return true;
    }
  }
  return error_set(error, "it needs cuBLAS 11 to 13: %s", versions[0].error.text);
}

static bool check(unsigned status, const char *call, struct error *error) {
  return status == CUBLAS_STATUS_SUCCESS ||
         error_set(error, "%s failed with cuBLAS status %u", call, status);
}

bool cublas_multiply(const struct product *product, struct error *error) {
  static cublasHandle_t handle;
  static const unsigned types[] = {[DTYPE_F32] = CUDA_R_32F,
                                   [DTYPE_F64] = CUDA_R_64F,
                                   [DTYPE_F16] = CUDA_R_16F,
                                   [DTYPE_BF16] = CUDA_R_16BF};
  static const float singles[] = {0, 1};
  static const double doubles[] = {0, 1};
  if (!accelerator_enter(error)) {
    return false;
  }
  if (!handle &&
      !(load(error) && check(cublas.cublasCreate_v2(&handle), "cublasCreate", error) &&
        check(cublas.cublasSetStream_v2(handle, accelerator_stream()), "cublasSetStream", error))) {
    handle = NULL;
    return false;
  }
  bool is_double = product->dtype == DTYPE_F64;
  const void *zero = is_double ? (const void *)&doubles[0] : &singles[0];
  const void *one = is_double ? (const void *)&doubles[1] : &singles[1];
  unsigned type = types[product->dtype];
  return check(cublas.cublasGemmEx(
                   handle, CUBLAS_OP_N, CUBLAS_OP_N, product->columns, product->rows,
                   product->inner, one, product->right, type, product->columns, product->left, type,
                   product->inner, zero, product->target, type, product->columns,
                   is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
               "cublasGemmEx", error);
}
