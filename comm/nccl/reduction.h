// Reductions that NCCL carries. Each is a step that follows a handshake.
#pragma once

#include <span>

#include <lockstep/comm/core/segments.h>
#include <lockstep/comm/nccl/transport.h>

namespace lockstep::detail {

/// Whether the segment is on a GPU, and NCCL would give it the result that the host would.
bool suits_nccl(const Segment&);

/// A segment, and what this rank's terms are multiplied by where it is a mean or is weighted.
struct ScaledSegment {
  Segment segment;
  std::optional<double> factor;
};

void all_reduce_on_gpus(NcclTeam&, std::span<const ScaledSegment>);
void reduce_on_gpus(NcclTeam&, const ScaledSegment&, int root, bool is_root);
/// As reduce_into_parts().
void reduce_scatter_on_gpus(NcclTeam&, const ScaledSegment&, const Group::Sizes&, int rank,
                            const Array& part);

}  // namespace lockstep::detail
