// A double of cuBLAS, which multiplies on the stream's thread. The fault "wrong_product=N" adds N
// to one element of each result, and "slow_product=N" delays each by N microseconds.
#include "compute/element.h"
#include "device/cuda/cublas_api.h"
#include "runtime.h"

#include <stdlib.h>
#include <unistd.h>

#define X(result, name, parameters, optional) result name parameters;
CUBLAS_FUNCTIONS(X)
#undef X

struct cublasContext {
  void *stream;
};

struct gemm {
  enum dtype dtype;
  size_t m, n, k;
  const void *a, *b;
  void *c;
};

unsigned cublasCreate_v2(cublasHandle_t *handle) {
  static struct cublasContext context;
  IN_CONTEXT();
  *handle = &context;
  return CUBLAS_STATUS_SUCCESS;
}

unsigned cublasSetStream_v2(cublasHandle_t handle, CUstream stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

// All three matrices are column-major.
static void multiply(void *argument) {
  const struct gemm *gemm = argument;
  for (size_t column = 0; column < gemm->n; column++) {
    double *sums = memory_zeroed(gemm->m, sizeof *sums);
    sums[0] = column == 0 && double_fault("wrong_product") > 0 ? double_fault("wrong_product") : 0;
    for (size_t i = 0; i < gemm->k; i++) {
      double factor = element_load(gemm->dtype, gemm->b, column * gemm->k + i).real;
      for (size_t row = 0; factor != 0 && row < gemm->m; row++) {
        sums[row] += factor * element_load(gemm->dtype, gemm->a, i * gemm->m + row).real;
      }
    }
    for (size_t row = 0; row < gemm->m; row++) {
      element_store(gemm->dtype, gemm->c, column * gemm->m + row, scalar_real(sums[row]));
    }
    free(sums);
  }
  if (double_fault("slow_product") > 0) {
    usleep((useconds_t)double_fault("slow_product"));
  }
}

unsigned cublasGemmEx(cublasHandle_t handle, unsigned transposes_a, unsigned transposes_b, int m,
                      int n, int k, const void *alpha, const void *a, unsigned a_type, int a_pitch,
                      const void *b, unsigned b_type, int b_pitch, const void *beta, void *c,
                      unsigned c_type, int c_pitch, unsigned compute_type, int algorithm) {
  IN_CONTEXT();
  struct gemm gemm = {a_type == CUDA_R_32F   ? DTYPE_F32
                      : a_type == CUDA_R_64F ? DTYPE_F64
                      : a_type == CUDA_R_16F ? DTYPE_F16
                                             : DTYPE_BF16,
                      (size_t)m, (size_t)n, (size_t)k};
  enum dtype scalars = compute_type == CUBLAS_COMPUTE_64F ? DTYPE_F64 : DTYPE_F32;
  RULE(handle->stream, "cuBLAS on the default stream is not ordered with ours");
  RULE((scalars == DTYPE_F64) == (gemm.dtype == DTYPE_F64), "the compute type does not fit");
  RULE(transposes_a == CUBLAS_OP_N && transposes_b == CUBLAS_OP_N && a_type == b_type &&
           a_type == c_type && a_pitch == m && b_pitch == k && c_pitch == m &&
           element_load(scalars, alpha, 0).real == 1 && element_load(scalars, beta, 0).real == 0,
       "this double has only the plain product");
  size_t size = dtype_size(gemm.dtype);
  gemm.a = double_device_pointer(a, gemm.m * gemm.k * size, "a matrix");
  gemm.b = double_device_pointer(b, gemm.k * gemm.n * size, "a matrix");
  gemm.c = double_device_pointer(c, gemm.m * gemm.n * size, "a product");
  double_enqueue(handle->stream, multiply, &gemm, sizeof gemm);
  return CUBLAS_STATUS_SUCCESS;
}
