// examples/halo.lua and examples/farm.lua in C, for Open MPI. They take the same arguments after
// the word halo or farm, and print the same line.
#include <math.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, size;

static void exchange(MPI_Comm mesh, double *grid, long width, int dimension, int by, long sent,
                     long received, MPI_Datatype edge) {
  int source;
  int destination;
  long step = dimension == 0 ? width : 1;
  MPI_Cart_shift(mesh, dimension, by, &source, &destination);
  MPI_Sendrecv(grid + sent * step, 1, edge, destination, 0, grid + received * step, 1, edge, source,
               0, mesh, MPI_STATUS_IGNORE);
}

static void relax(const double *restrict old, double *restrict new, long n) {
  long width = n + 2;
  for (long row = width; row <= n * width; row += width) {
    for (long i = row + 1; i <= row + n; i++) {
      new[i] = 0.25 * (old[i - 1] + old[i + 1] + old[i - width] + old[i + width]);
    }
  }
}

static void halo(long n, long steps) {
  long width = n + 2;
  int rows = size % 2 == 0 ? 2 : 1;
  MPI_Comm mesh;
  MPI_Datatype edges[2];
  MPI_Cart_create(MPI_COMM_WORLD, 2, (int[]){rows, size / rows}, (int[]){0, 0}, 0, &mesh);
  MPI_Type_contiguous((int)width, MPI_DOUBLE, &edges[0]);
  MPI_Type_vector((int)width, 1, (int)width, MPI_DOUBLE, &edges[1]);
  MPI_Type_commit(&edges[0]);
  MPI_Type_commit(&edges[1]);
  double *grids = calloc((size_t)(2 * width * width), sizeof *grids);
  if (!grids) {
    abort();
  }
  for (long i = 0; i < 2 * width * width; i++) {
    grids[i] = i / width % width % (n + 1) == 0 || i % width % (n + 1) == 0;
  }
  double started = MPI_Wtime();
  for (long step = 0; step < steps; step++) {
    double *grid = grids + step % 2 * width * width;
    for (int dimension = 0; dimension < 2; dimension++) {
      exchange(mesh, grid, width, dimension, 1, n, 0, edges[dimension]);
      exchange(mesh, grid, width, dimension, -1, 1, n + 1, edges[dimension]);
    }
    relax(grid, grids + (step + 1) % 2 * width * width, n);
  }
  double mean = 0;
  for (long i = 0; i < n * n; i++) {
    mean +=
        grids[steps % 2 * width * width + (i / n + 1) * width + i % n + 1] / (double)(n * n * size);
  }
  MPI_Allreduce(MPI_IN_PLACE, &mean, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (rank == 0) {
    printf("mean after %ld steps: %.9f\n%g\n", steps, mean, MPI_Wtime() - started);
  }
  free(grids);
}

static bool is_prime(long number) {
  for (long divisor = 2, last = (long)sqrt((double)number); divisor <= last; divisor++) {
    if (number % divisor == 0) {
      return false;
    }
  }
  return number > 1;
}

static void farm(long tasks, long numbers) {
  long count = 0;
  long total = 0;
  double started = MPI_Wtime();
  for (long task = 1; rank == 0 && task < tasks + size; task++) {
    MPI_Status status;
    MPI_Recv(&count, 1, MPI_LONG, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &status);
    total += count;
    MPI_Send(&(long){task <= tasks ? task : 0}, 1, MPI_LONG, status.MPI_SOURCE, 0, MPI_COMM_WORLD);
  }
  for (long task = rank; task > 0;) {
    MPI_Send(&count, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD);
    MPI_Recv(&task, 1, MPI_LONG, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    count = 0;
    for (long number = (task - 1) * numbers + 1; task > 0 && number <= task * numbers; number++) {
      count += is_prime(number);
    }
  }
  if (rank == 0) {
    printf("%ld primes up to %ld\n%g\n", total, tasks * numbers, MPI_Wtime() - started);
  }
}

int main(int argc, char **argv) {
  if (argc != 4) {
    return 2;
  }
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  (strcmp(argv[1], "halo") == 0 ? halo : farm)(strtol(argv[2], NULL, 10),
                                               strtol(argv[3], NULL, 10));
  return MPI_Finalize();
}
