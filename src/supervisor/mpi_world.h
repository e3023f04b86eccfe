// What an MPI program needs of its launcher, whichever protocol its library speaks. The owner
// decides what follows from the ranks' requests; see lua/distrun/report/mpi_state.lua.
#pragma once

#include "supervisor/peer.h"
#include "supervisor/rank.h"

// Both are NULL unless the ranks are offered MPI.
extern struct mpi_world {
  const char *name;
  const char *process_mapping; // which rank is on which node, in PMI-1's words; may be empty
} mpi_world;

void mpi_world_start(const struct message_mpi *settings);
size_t mpi_world_app_count(void);
int mpi_world_app_size(size_t app);
int mpi_world_app_of(int world_rank);
// Whether the port is the MASTER_PORT of a world of the job.
bool mpi_world_is_port_reserved(int port);

// Reports an mpi_request to the owner. `text` may be NULL.
void mpi_world_report(struct rank *rank, const char *request, int status, const char *text);
// Whether a rank of this node is between MPI_Init and MPI_Finalize.
bool mpi_world_is_in_use(void);

// Gets the data of all nodes, joined in any order. It is valid only during the call.
typedef void mpi_fence_done(struct field all, void *context);
// Call this once all ranks of this node are in a fence. Fences finish in order.
void mpi_world_fence(struct field own, mpi_fence_done *done, void *context);
void mpi_world_receive_fence(struct field bytes);
