// The collectives that reduce, handshake and all, under the name of a call. Their segments have
// been checked and given their events, and may have any strides.
#pragma once

#include <span>

#include <lockstep/comm/core/call.h>
#include <lockstep/comm/core/group_state.h>
#include <lockstep/comm/core/segments.h>

namespace lockstep::detail {

/// As all_reduce_segments().
double reduce_segments(GroupState&, const Call&, std::span<const Segment>, Weight = {},
                       std::optional<double> settled_count = {});
void reduce_to_root(GroupState&, const Call&, const Segment&, int root);
/// Cuts the reduction along the first dimension, and fills `part`, which is new and contiguous.
void reduce_into_parts(GroupState&, const Call&, const Segment&, const Group::Sizes&,
                       const Array& part);

}  // namespace lockstep::detail
