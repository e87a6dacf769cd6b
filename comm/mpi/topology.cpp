#include <sched.h>

#include <cstring>

#include <lockstep/comm/mpi/calls.h>
#include <lockstep/comm/mpi/topology.h>

namespace lockstep::detail {

Topology survey(MPI_Comm communicator) {
  Topology topology;
  int size = 0;
  MPI_Comm_rank(communicator, &topology.rank);
  MPI_Comm_size(communicator, &size);

  MPI_Comm local = MPI_COMM_NULL;
  check_mpi("MPI_Comm_split_type",
            MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local));
  MPI_Comm_size(local, &topology.local_size);
  int machine = topology.rank;
  check_mpi("MPI_Bcast", MPI_Bcast(&machine, 1, MPI_INT, 0, local));
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) std::memset(&cores, 0xff, sizeof cores);
  check_mpi("MPI_Allreduce",
            MPI_Allreduce(MPI_IN_PLACE, &cores, sizeof cores, MPI_BYTE, MPI_BOR, local));
  topology.local_cores = CPU_COUNT(&cores);
  MPI_Comm_free(&local);

  topology.machines.resize(static_cast<std::size_t>(size));
  check_mpi("MPI_Allgather", MPI_Allgather(&machine, 1, MPI_INT, topology.machines.data(), 1,
                                           MPI_INT, communicator));
  return topology;
}

}  // namespace lockstep::detail
