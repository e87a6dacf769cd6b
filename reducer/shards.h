// A deterministic step, whose result has the same bits on any number of ranks. Its *shards* are
// micro-batches: fixed parts of the global batch, each with its own forward and backward.
#pragma once

#include <cstdint>
#include <functional>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

struct ShardedStep {
  /// Into how many fixed parts the global batch is cut. At least one for each rank.
  int shards = 1;
  /// With the shard's number, these two key the default generator.
  std::uint64_t seed = 0;
  std::int64_t step = 0;
};

struct ShardLoss {
  Tensor loss;  ///< A mean over `count` samples or tokens. With a count of 0 it is ignored.
  double count;
};

/// Runs the forward pass of one shard.
using ShardForward = std::function<ShardLoss(int shard)>;

}  // namespace lockstep
