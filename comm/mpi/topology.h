#pragma once

#include <mpi.h>

#include <vector>

namespace lockstep::detail {

/// Where the ranks of a communicator run.
struct Topology {
  int rank = 0;
  std::vector<int> machines;  ///< For each rank, the lowest rank on its machine.
  int local_size = 1;         ///< The ranks on this machine.
  int local_cores = 1;        ///< The cores that any of them may run on.
};

/// A blocking collective.
Topology survey(MPI_Comm);

}  // namespace lockstep::detail
