#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/reducer/ddp/synchronizer.h>
#include <lockstep/reducer/deterministic/tree_sum.h>
#include <lockstep/reducer/shards.h>

namespace lockstep::detail {

/// One call of backward_in_shards(). Each shard's gradients, buffers and loss, times its count, are
/// laid end to end in one vector for each precision, and those vectors go through a TreeSum.
class ShardedBackward {
 public:
  ShardedBackward(Synchronizer&, const ShardedStep&);

  /// A collective. Returns the mean loss.
  double run(const ShardForward&);

 private:
  /// Where one tensor lies in the vectors.
  struct Place {
    Array in(const std::map<Dtype, Array>& vectors) const;

    Dtype dtype;
    std::int64_t start;
    Shape shape;
  };
  struct Buffer {
    Array values;
    nn::BufferSync sync;
    Array at_start;
    std::uint64_t version;
    std::optional<Place> place;  ///< Only for a mean.
    Array result;                ///< Only for the others: what this rank's shards have made of it.
  };

  Place reserve(const Shape&, Dtype);
  void plan();
  void run_shard(int shard, const ShardForward&);
  void collect_buffers(int shard, const std::map<Dtype, Array>& vectors, double count);
  void restore_buffers();
  void settle_buffer(const Buffer&, const std::map<Dtype, Array>& means);
  void settle(const std::map<Dtype, Array>& means);

  Synchronizer& synchronizer_;
  const Group& group_;
  ShardedStep step_;
  ShardRange own_;
  Device device_;

  std::map<Dtype, std::int64_t> lengths_;
  std::vector<std::optional<Place>> gradients_;  ///< None for what is frozen on every rank.
  std::vector<Buffer> buffers_;
  std::map<Dtype, TreeSum> trees_;
  std::vector<double> tallies_;  ///< For each shard of this rank: its count, and count times loss.
  std::vector<bool>
      touched_;  ///< The parameters that have a gradient, then the buffers that changed.
};

}  // namespace lockstep::detail
