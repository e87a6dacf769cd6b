// The Transport for arrays in host memory: shared memory within a node, and MPI between nodes.
#pragma once

#include <memory>

#include <lockstep/comm/core/options.h>
#include <lockstep/comm/mpi/network.h>

namespace lockstep::detail {

/// A collective of the members of a connected channel, which makes a group of them.
Group make_group_on(const std::shared_ptr<Network>&, std::shared_ptr<Channel>, const GroupOptions&);

}  // namespace lockstep::detail
