// Reductions in host memory, over shared memory and MPI. Each is a step that follows a handshake.
#pragma once

#include <optional>
#include <span>

#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/index_range.h>
#include <lockstep/comm/core/segments.h>

namespace lockstep::detail {

/// A segment whose array is contiguous and on "cpu". All neighbours have its placement alike.
struct HostSegment : Segment {
  std::optional<Placement> placement;
};

/// What the sum of a segment is divided by.
double divisor_of(const Segment&, const Agreement&, int ranks);

void all_reduce_on_host(GroupState&, std::span<const HostSegment>, const Agreement&);
/// Changes only root's array.
void reduce_on_host(GroupState&, const HostSegment&, const Agreement&, int root);
/// Rank r gets the elements parts[r] in its `result`, which is contiguous.
void reduce_scatter_on_host(GroupState&, const HostSegment&, const Agreement&,
                            std::span<const IndexRange> parts, const Array& result);

}  // namespace lockstep::detail
