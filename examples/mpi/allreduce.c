/*
 * Sums the ranks of an MPI program. In a parallel job, any of these runs it on all of the slots:
 *
 *     mpicc.mpich allreduce.c -o allreduce
 *     xcectl run --nodes 2 --tasks-per-node 2 -- xcectl tasks -- ./allreduce
 *     xcectl run --nodes 2 --tasks-per-node 2 -- mpiexec.mpich ./allreduce
 *
 *     mpicc.openmpi allreduce.c -o allreduce
 *     xcectl run --nodes 2 --tasks-per-node 2 -- xcectl tasks -- ./allreduce
 *     xcectl run --nodes 2 --tasks-per-node 2 -- mpirun.openmpi ./allreduce
 */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    int rank, size, sum;
    const char *host = getenv("XCE_HOST");

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d on %s: the ranks add up to %d\n", rank, size, host ? host : "?", sum);
    MPI_Finalize();
    return 0;
}
