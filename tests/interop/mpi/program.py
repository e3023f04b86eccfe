"""Gathers the ranks. With an argument, rank 1 waits for a message that never comes."""

import os
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
if sys.argv[1:] and world.rank == 1:
    world.Recv(bytearray(1), source=0)  # deadlock
world.Barrier()  # barrier
os.write(1, f"rank {world.rank}: {world.allgather(world.rank)}\n".encode())
