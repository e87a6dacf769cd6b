#include "mpi_spy.h"

#include <mpi.h>
#include <unistd.h>

lockstep::test::MpiCalls& lockstep::test::mpi_calls() {
  static MpiCalls calls;
  return calls;
}

namespace {

using lockstep::test::mpi_calls;

int counted(int result) {
  ++(gettid() == getpid() ? mpi_calls().on_main_thread : mpi_calls().on_other_threads);
  return result;
}

int counted_as_start_or_end(int result) {
  ++mpi_calls().starts_and_ends;
  return result;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names.
int MPI_Init(int* argc, char*** argv) { return counted_as_start_or_end(PMPI_Init(argc, argv)); }

int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  return counted_as_start_or_end(PMPI_Init_thread(argc, argv, required, provided));
}

int MPI_Finalize() { return counted_as_start_or_end(PMPI_Finalize()); }

// Whatever the library sends, it starts and polls with some of these.

int MPI_Isend(const void* data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return counted(PMPI_Isend(data, count, type, rank, tag, comm, request));
}

int MPI_Irecv(void* data, int count, MPI_Datatype type, int rank, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return counted(PMPI_Irecv(data, count, type, rank, tag, comm, request));
}

int MPI_Test(MPI_Request* request, int* flag, MPI_Status* status) {
  return counted(PMPI_Test(request, flag, status));
}

int MPI_Testall(int count, MPI_Request* requests, int* flag, MPI_Status* statuses) {
  return counted(PMPI_Testall(count, requests, flag, statuses));
}

int MPI_Iprobe(int rank, int tag, MPI_Comm comm, int* flag, MPI_Status* status) {
  return counted(PMPI_Iprobe(rank, tag, comm, flag, status));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
