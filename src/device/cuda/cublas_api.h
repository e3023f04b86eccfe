// The part of cuBLAS that we use. tests/toolkit/cublas.c checks it against the real header.
#pragma once

#include "device/cuda/api.h"

#define CUBLAS_CONSTANTS(X)                                                                        \
  X(CUBLAS_STATUS_SUCCESS, 0)                                                                      \
  X(CUBLAS_OP_N, 0)                                                                                \
  X(CUBLAS_GEMM_DEFAULT, -1)                                                                       \
  X(CUBLAS_COMPUTE_32F, 68)                                                                        \
  X(CUBLAS_COMPUTE_64F, 70)                                                                        \
  X(CUDA_R_32F, 0)                                                                                 \
  X(CUDA_R_64F, 1)                                                                                 \
  X(CUDA_R_16F, 2)                                                                                 \
  X(CUDA_R_16BF, 14)

#ifndef CUBLAS_VERSION
#define X(name, value) name = (value),
enum { CUBLAS_CONSTANTS(X) };
#undef X
typedef struct cublasContext *cublasHandle_t;
#endif

// The header's enumerations are unsigned, but for that of the algorithms.
// clang-format off
#define CUBLAS_FUNCTIONS(X) \
  X(unsigned, cublasCreate_v2, (cublasHandle_t *), false) \
  X(unsigned, cublasSetStream_v2, (cublasHandle_t, CUstream), false) \
  X(unsigned, cublasGemmEx, (cublasHandle_t, unsigned, unsigned, int, int, int, const void *, \
                             const void *, unsigned, int, const void *, unsigned, int, \
                             const void *, void *, unsigned, int, unsigned, int), false)
// clang-format on
