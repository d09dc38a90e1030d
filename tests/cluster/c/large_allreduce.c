/* An allreduce that is large enough for ranks on one host to read each other's memory if they may. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 18 };
static int numbers[COUNT];

int main(int count, char **words) {
    int rank, size;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    numbers[COUNT - 1] = rank;
    MPI_Allreduce(MPI_IN_PLACE, numbers, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d on %s: the ranks add up to %d\n", rank, size, getenv("XCE_HOST"),
           numbers[COUNT - 1]);
    return MPI_Finalize();
}
