// An MPI program that does what its argument names. Rank 1 is the one that misbehaves.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int rank, size;

// Uses the world, this node's ranks, a ring of large messages and a window.
static void compute(void) {
  int sum;
  int neighbours;
  int *app;
  int has_app;
  MPI_Comm node;
  MPI_Allreduce(&(int){rank + 1}, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Comm_size(node, &neighbours);
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, (void *)&app, &has_app);
  static int ring[100000];
  ring[99999] = rank;
  MPI_Sendrecv_replace(ring, 100000, MPI_INT, (rank + 1) % size, 0, (rank + size - 1) % size, 0,
                       MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  int *shared;
  MPI_Win window;
  MPI_Win_allocate_shared(sizeof(int), 1, MPI_INFO_NULL, node, (void *)&shared, &window);
  MPI_Win_free(&window);
  printf("rank %d of %d: sum %d, %d on the node, from %d, app %d\n", rank, size, sum, neighbours,
         ring[99999], has_app ? *app : 0);
}

static void exchange_halo(void) {
  int value;
  MPI_Recv(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); // deadlock
}

static void misbehave(const char *what, const char *program) {
  MPI_Comm children;
  if (strcmp(what, "deadlock") == 0) {
    exchange_halo();
  } else if (strcmp(what, "sleep") == 0) {
    sleep(100); // sleep
  } else if (strcmp(what, "abort") == 0) {
    MPI_Abort(MPI_COMM_WORLD, 42);
  } else if (strcmp(what, "leave") == 0) {
    exit(0);
  } else if (strcmp(what, "crash") == 0) {
    abort();
  } else if (strcmp(what, "spawn") == 0) {
    MPI_Comm_spawn(program, MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &children,
                   MPI_ERRCODES_IGNORE);
  } else if (strcmp(what, "publish") == 0) {
    MPI_Publish_name("service", MPI_INFO_NULL, "port");
  }
}

int main(int count, char **arguments) {
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (count == 1) {
    compute();
  } else if (rank == 1) {
    misbehave(arguments[1], arguments[0]);
  }
  MPI_Barrier(MPI_COMM_WORLD); // barrier
  MPI_Finalize();
  return 0;
}
