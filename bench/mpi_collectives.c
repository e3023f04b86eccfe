// MPI's side of scripts/compare, with the arguments and the method of collectives.lua.
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BATCHES 5
#define BATCH_SECONDS 0.005
#define BYTE 0x3f
#define WORLD MPI_COMM_WORLD

enum op { BARRIER, BROADCAST, ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, OPS };
static const char *const prefixes[OPS] = {
    "barrier:", "broadcast:", "all_reduce:", "all_gather:", "reduce_scatter:", "all_to_all:"};
static int rank, size = 1;
static bool rewrites;

static void loop(enum op op, float *input, float *output, int count, int calls) {
  int part = count / size;
  size_t input_bytes = (size_t)(op == ALL_GATHER ? part : count) * sizeof *input;
  for (int call = 1; call <= calls; call++) {
    if (rewrites && op != BARRIER && (op != BROADCAST || call % size == rank)) {
      memset(input, BYTE, input_bytes);
    }
    if (op == BARRIER) {
      MPI_Barrier(WORLD);
    } else if (op == BROADCAST) {
      MPI_Bcast(input, count, MPI_FLOAT, call % size, WORLD);
    } else if (op == ALL_REDUCE) {
      MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, WORLD);
    } else if (op == ALL_GATHER) {
      MPI_Allgather(input, part, MPI_FLOAT, output, part, MPI_FLOAT, WORLD);
    } else if (op == REDUCE_SCATTER) {
      MPI_Reduce_scatter_block(input, output, part, MPI_FLOAT, MPI_SUM, WORLD);
    } else {
      MPI_Alltoall(input, part, MPI_FLOAT, output, part, MPI_FLOAT, WORLD);
    }
  }
}

static double measure(enum op op, float *input, float *output, int count) {
  double best = 1e9;
  for (int calls = size, batches = 0; batches < BATCHES;) {
    MPI_Barrier(WORLD);
    double start = MPI_Wtime();
    loop(op, input, output, count, calls);
    double seconds = MPI_Wtime() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    if (seconds < BATCH_SECONDS) {
      calls *= 2;
      best = 1e9;
      batches = 0;
    } else {
      best = seconds / calls < best ? seconds / calls : best;
      batches++;
    }
  }
  return best;
}

static bool run_case(const char *text) {
  enum op op = BARRIER;
  while (op < OPS && strncmp(text, prefixes[op], strlen(prefixes[op])) != 0) {
    op++;
  }
  size_t bytes = op < OPS ? strtoul(text + strlen(prefixes[op]), NULL, 10) : 0;
  size_t room = bytes / 4096 * 4096 + 4096;
  float *input = op < OPS ? aligned_alloc(4096, 2 * room) : NULL;
  if (!input) {
    return false;
  }
  float *output = memset((char *)input + room, 0, room);
  memset(input, BYTE, room);
  float expected = input[0] * (float)(op == ALL_REDUCE || op == REDUCE_SCATTER ? size : 1);
  double seconds = measure(op, input, output, (int)(bytes / sizeof *input));
  bool is_right =
      op <= BROADCAST || (output[0] > 0.999F * expected && output[0] < 1.001F * expected);
  if (rank == 0) {
    printf("%g\n", seconds);
  }
  free(input);
  return is_right;
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Allreduce(MPI_IN_PLACE, &size, 1, MPI_INT, MPI_SUM, WORLD);
  rewrites = argc > 1 && strcmp(argv[1], "rewritten") == 0;
  for (int i = 2; i < argc; i++) {
    if (!run_case(argv[i])) {
      (void)fprintf(stderr, "%s has failed\n", argv[i]);
      return MPI_Abort(WORLD, 1);
    }
  }
  return MPI_Finalize();
}
