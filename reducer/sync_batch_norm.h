#pragma once

#include <lockstep/comm/group.h>
#include <lockstep/nn/layers.h>

namespace lockstep::nn {

/// BatchNorm over the samples of all ranks, however unevenly they are spread. In training, forward
/// and backward are collectives: a rank with no samples still runs both, on an empty batch.
struct SyncBatchNorm : BatchNorm {
  explicit SyncBatchNorm(std::int64_t channels, Group ranks = Group::world(), double epsilon = 1e-5,
                         double update_rate = 0.1);
  Tensor forward(const Tensor&);

  Group group;
};

}  // namespace lockstep::nn
