// The bridge for programs that use MPI themselves. No other public header includes MPI.
#pragma once

#include <mpi.h>

#include <lockstep/comm/group.h>

namespace lockstep {

/// The ranks of `communicator`, which must all make this call. The group works on a duplicate,
/// so it never meets the program's messages. Starting and ending MPI stay with the program.
Group from_mpi(MPI_Comm communicator);

}  // namespace lockstep
