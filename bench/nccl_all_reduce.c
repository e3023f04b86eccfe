// The plain NCCL side of the GPU check's timing, by the method of device_all_reduce.lua.
// Usage, as ranks: nccl_all_reduce CALLS BYTES ID_FILE blocking|queued. It loads the libraries that
// DISTRUN_CUDA_LIBRARY and DISTRUN_NCCL_LIBRARY name, so that both sides use the same ones.
#include <dlfcn.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/stream/nccl_api.h"
#include "base/clock.h"

#define BATCHES 7

#define X(name, parameters) static CUresult(*name) parameters;
CUDA_FUNCTIONS(X)
#undef X
#define X(result, name, parameters, optional) static result(*name) parameters;
NCCL_FUNCTIONS(X)
#undef X

static void require(int condition, const char *what) {
  if (!condition) {
    (void)fprintf(stderr, "nccl_all_reduce: %s failed\n", what);
    exit(1);
  }
}
#define CALL(name, ...) require(name(__VA_ARGS__) == 0, #name)

static const char *variable(const char *name, const char *otherwise) {
  const char *value = getenv(name);
  return value && *value ? value : otherwise;
}

static void load_libraries(void) {
  void *cuda = dlopen(variable("DISTRUN_CUDA_LIBRARY", "libcuda.so.1"), RTLD_NOW);
  void *nccl = dlopen(variable("DISTRUN_NCCL_LIBRARY", "libnccl.so.2"), RTLD_NOW);
  require(cuda && nccl, "loading the libraries");
#define X(name, parameters) *(void **)&(name) = dlsym(cuda, #name);
  CUDA_FUNCTIONS(X)
#undef X
#define X(result, name, parameters, optional) *(void **)&(name) = dlsym(nccl, #name);
  NCCL_FUNCTIONS(X)
#undef X
}

// Rank 0 writes the id in one piece, and the others read until they have it.
static ncclUniqueId share_id(int rank, const char *path) {
  ncclUniqueId id;
  if (rank == 0) {
    CALL(ncclGetUniqueId, &id);
  }
  for (size_t moved = 0; !moved; usleep(1000)) {
    FILE *file = fopen(path, rank == 0 ? "wb" : "rb");
    require(file || rank != 0, "writing the id");
    if (file) {
      moved = rank == 0 ? fwrite(&id, sizeof id, 1, file) : fread(&id, sizeof id, 1, file);
      require(fclose(file) == 0, "closing the id's file");
    }
  }
  return id;
}

static void *device_floats(size_t count) {
  CUdeviceptr address;
  void *pointer;
  CALL(cuMemAlloc_v2, &address, count * sizeof(float));
  return *(void **)memcpy(&pointer, &address, sizeof pointer);
}

int main(int argc, char **argv) {
  require(argc == 5, "reading CALLS BYTES ID_FILE blocking|queued");
  long calls = strtol(argv[1], NULL, 10);
  size_t count = strtoul(argv[2], NULL, 10) / sizeof(float);
  int rank = (int)strtol(variable("RANK", "0"), NULL, 10);
  int size = (int)strtol(variable("WORLD_SIZE", "1"), NULL, 10);
  bool only_queues = strcmp(argv[4], "queued") == 0;
  load_libraries();

  CUdevice device;
  CUcontext context;
  CUstream stream;
  ncclComm_t communicator;
  CALL(cuInit, 0);
  CALL(cuDeviceGet, &device, rank);
  CALL(cuDevicePrimaryCtxRetain, &context, device);
  CALL(cuCtxSetCurrent, context);
  CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  CALL(ncclCommInitRank, &communicator, size, share_id(rank, argv[3]), rank);
  void *input = device_floats(count);
  void *output = device_floats(count);

  uint64_t best = UINT64_MAX;
  for (int batch = 0; batch < BATCHES; batch++) {
    uint64_t start = clock_now();
    for (long call = 0; call < calls; call++) {
      CALL(ncclAllReduce, input, output, count, ncclFloat32, ncclSum, communicator, stream);
      if (!only_queues || call == calls - 1) {
        CALL(cuStreamSynchronize, stream);
      }
    }
    uint64_t took = clock_now() - start;
    best = took < best ? took : best;
  }
  if (rank == 0) {
    printf("seconds %g\n", (double)best / 1e9 / (double)calls);
    unlink(argv[3]);
  }
  if (ncclCommFinalize) {
    CALL(ncclCommFinalize, communicator);
  }
  CALL(ncclCommDestroy, communicator);
  return 0;
}
