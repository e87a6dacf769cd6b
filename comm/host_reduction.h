// Reductions in host memory, over shared memory and MPI.
#pragma once

#include <optional>

#include <lockstep/comm/group_state.h>
#include <lockstep/comm/segments.h>

namespace lockstep::detail {

/// What the sum of a segment is divided by.
double divisor_of(const Segment&, const Agreement&, int ranks);

/// A step that follows a handshake, for a contiguous segment on "cpu". With a placement, which all
/// neighbours must have alike, they may still be writing until the node's next barrier.
void reduce_on_host(GroupState&, const Segment&, const Agreement&,
                    const std::optional<Placement>& = {});

}  // namespace lockstep::detail
