#pragma once

#include <span>

#include <lockstep/comm/call.h>
#include <lockstep/comm/group_state.h>
#include <lockstep/comm/segments.h>

namespace lockstep::detail {

/// The collective behind every reduction: as all_reduce_segments(), under the name of `call`, for
/// segments in host memory that have been checked.
double reduce_segments(GroupState&, const Call& call, std::span<const Segment>, Weight = {});

}  // namespace lockstep::detail
