// The Transport for arrays on GPUs.
#pragma once

#include <memory>
#include <span>

#include <lockstep/comm/core/transport.h>

namespace lockstep::detail {

/// Records in the descriptor which of the segments NCCL could reduce, and on which GPU.
void describe_gpu_segments(CallDescriptor&, std::span<const Segment>);

/// A step of a collective: joins one GPU of each rank in a communicator. If some rank cannot, it
/// returns null on all ranks, after one warning. `host` takes the segments that NCCL does not.
std::unique_ptr<Transport> connect_nccl(Link&, Transport& host, int gpu);

}  // namespace lockstep::detail
