! Sums the ranks. With an argument, rank 1 waits for a message that never comes.
program sum_ranks
  use mpi
  implicit none
  integer :: rank, total, error
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  if (command_argument_count() > 0 .and. rank == 1) then
    call MPI_Recv(total, 1, MPI_INTEGER, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! deadlock
  end if
  call MPI_Allreduce(rank, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error) ! barrier
  print '(a, i0, a, i0)', 'rank ', rank, ': sum ', total
  call MPI_Finalize(error)
end program
