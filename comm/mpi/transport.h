// The Transport for arrays in host memory: shared memory within a node, and MPI between nodes.
#pragma once

#include <memory>

#include <lockstep/comm/core/options.h>
#include <lockstep/comm/mpi/network.h>

namespace lockstep::detail {

/// A collective of all the network's ranks, which makes their first group.
Group make_first_group(const std::shared_ptr<Network>&, const GroupOptions&);

}  // namespace lockstep::detail
