// The least that an MPI job can do: start, sum one number, and end.
#include <mpi.h>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  float number = 1;
  MPI_Allreduce(MPI_IN_PLACE, &number, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  return MPI_Finalize();
}
