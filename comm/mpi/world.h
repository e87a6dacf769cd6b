// This process's time in MPI, from the first network to the exit.
#pragma once

#include <mpi.h>

#include <memory>

#include <lockstep/comm/group.h>
#include <lockstep/comm/mpi/network.h>

namespace lockstep::detail {

/// Whether MPI has been started, by the program or the library. It may have ended since.
bool mpi_has_started();
bool mpi_has_ended();
/// Whether this process is a child that a rank has forked after it joined the job.
bool is_forked_from_rank();

/// The network of all ranks. The first call is a blocking collective, and starts MPI if need be.
std::shared_ptr<Network> world_network();
/// Null until world_network() has returned. It never blocks.
std::shared_ptr<Network> world_network_if_open();
/// A network on a communicator of the program's. It lasts as long as MPI does.
std::shared_ptr<Network> open_network(MPI_Comm);

/// MPI_Finalize is collective, so if `world` is broken at exit, it is called only if all ranks
/// exit together.
void finalize_only_if_unbroken(const Group& world);

}  // namespace lockstep::detail
