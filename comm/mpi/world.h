// What other code needs to know of MPI in this process, with no need to include its header.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

class Network;

/// Whether MPI has been started, by the program or the library. It may have ended since.
bool mpi_has_started();
/// Whether the thread level of MPI, which must have started, lets groups have threads of their own.
bool mpi_allows_threads();
/// Whether this process is a child that a rank has forked after it joined the job.
bool is_forked_from_rank();

/// The network of all ranks. The first call is a blocking collective, and starts MPI if need be.
std::shared_ptr<Network> world_network();
/// Null until world_network() has returned. It never blocks.
std::shared_ptr<Network> world_network_if_open();

/// Gives this rank's text to the other members by some outside means, and returns those of all
/// members in their order.
using ExchangeAmongMembers = std::function<std::vector<std::string>(const std::string&)>;
/// A group of some ranks of the world. Unlike split(), only its members take part.
Group make_subgroup(const ExchangeAmongMembers&);

// Plain calls of MPI, for `lockstep doctor` and `lockstep bench`.
/// As in "Open MPI v4.1.4" or "MPICH 4.0.2".
std::string mpi_library_version();
/// Otherwise the library is taken for MPICH or a relative.
bool is_open_mpi();
/// Calls MPI_Init_thread as a rank would and MPI_Finalize, and returns the code of the second.
int start_and_end_mpi();
/// MPI_Allreduce in place, on MPI_COMM_WORLD.
void sum_by_mpi_allreduce(std::span<float> values);

}  // namespace lockstep::detail
