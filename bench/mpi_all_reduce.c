// MPI's side of scripts/compare, by the same method as all_reduce.lua.
// Usage: mpi_all_reduce [MODE BYTES...]. With no arguments it does one all_reduce and exits.
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BATCHES 7
#define BYTE 0x3f

// The best batch's seconds for each call, taking the slowest rank's time in each batch.
static double measure(float *input, float *output, int count, bool rewrites) {
  int calls = 8000000 / (count + 200) + 3;
  double best = 1e9;
  for (int batch = 0; batch < BATCHES; batch++) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int call = 0; call < calls; call++) {
      if (rewrites) {
        memset(input, BYTE, (size_t)count * sizeof *input);
      }
      MPI_Allreduce(input == output ? MPI_IN_PLACE : input, output, count, MPI_FLOAT, MPI_SUM,
                    MPI_COMM_WORLD);
    }
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    best = seconds < best ? seconds : best;
  }
  return best;
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  int rank;
  int size = 1;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Allreduce(MPI_IN_PLACE, &size, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  for (int i = 2; i < argc; i++) {
    size_t bytes = strtoul(argv[i], NULL, 10);
    int count = (int)(bytes / sizeof(float));
    float *input = aligned_alloc(64, 2 * (bytes + 63) / 64 * 64 + 64);
    if (!input) {
      return MPI_Abort(MPI_COMM_WORLD, 1);
    }
    float *output = strcmp(argv[1], "in-place") == 0 ? input : input + (bytes + 63) / 64 * 16;
    memset(input, BYTE, bytes);
    float sum = (float)size * input[0];
    double seconds = measure(input, output, count, strcmp(argv[1], "reused") != 0);
    if (output[count - 1] != sum) {
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (rank == 0) {
      printf("%g\n", seconds);
    }
    free(input);
  }
  return MPI_Finalize();
}
