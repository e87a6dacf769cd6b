#pragma once

#include <lockstep/reducer/shards.h>

namespace lockstep::detail {

class Synchronizer;

struct ShardRange {
  int begin;
  int end;
};

ShardRange shards_of_rank(int shards, int rank, int ranks);

/// DistributedDataParallel::backward_in_shards().
double deterministic_backward(Synchronizer&, const ShardedStep&, const ShardForward&);

}  // namespace lockstep::detail
