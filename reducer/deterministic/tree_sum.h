// The pairwise sum over shard numbers: ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)).
#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/comm/group.h>

namespace lockstep::detail {

struct ShardRange {
  int begin;
  int end;
};

ShardRange shards_of_rank(int shards, int rank, int ranks);

/// Adds only siblings of the tree, so the bits of the sum do not depend on which rank has which
/// shard.
class TreeSum {
 public:
  explicit TreeSum(int first_shard) : next_(first_shard) {}

  /// The sum of the next `shards` shards, a subtree. Its memory may be overwritten.
  void push(Array sum, int shards = 1);

  /// A collective, after each rank has pushed its range of `shards`: the whole sum, divided by
  /// `divisor`. Ranks only exchange bytes. The vectors' length must divide by the number of ranks.
  Array finish(const Group&, int shards, double divisor);
  /// The whole sum, where one process has pushed every shard.
  Array total();

 private:
  struct Subtree {
    Array sum;
    int shards;
  };
  void merge_last_two();

  int next_;
  std::vector<Subtree> open_;
};

}  // namespace lockstep::detail
