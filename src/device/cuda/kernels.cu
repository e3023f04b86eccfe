// The kernels for nvcc, which turns them into the PTX that the binary carries.
#define SPECIALISED static __device__ __forceinline__
#define KERNEL extern "C" __global__
#define UNROLLED _Pragma("unroll")
#define THREAD_INDEX ((size_t)blockIdx.x * blockDim.x + threadIdx.x)
#define THREAD_COUNT ((size_t)gridDim.x * blockDim.x)

#include "device/cuda/kernels.h"
