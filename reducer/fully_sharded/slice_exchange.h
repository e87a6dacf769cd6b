// The collectives on sharded arrays: all-gathers of their slices, and reduce-scatters of their
// gradients. Each call is a round of negotiation.h, in which this rank serves the others too.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include <lockstep/reducer/fully_sharded/negotiation.h>

namespace lockstep::detail {

/// This rank's slice_of_rank() of a sharded array.
struct LocalSlice {
  ShardKey key;
  std::int64_t whole_length;
  Array values;
};

using ArraysByKey = std::map<ShardKey, Array>;

/// This rank's slices of the weighted sums of all ranks' gradients, in float32 or float64.
struct GradientSums {
  ArraysByKey slices;
  /// They have been divided by this. It is the total weight in the first reduce-scatter, so after a
  /// step of one pass they are means already.
  double unit = 0;
};

class SliceExchange {
 public:
  /// With `overlaps`, rounds run on the group's thread while this one computes.
  SliceExchange(Group group, bool overlaps) : overlaps_(overlaps), group_(std::move(group)) {}

  /// Lets other ranks ask for a slice, for as long as the result lives. It may get another key.
  std::shared_ptr<const LocalSlice> publish(LocalSlice);

  // `changes` is as in ShardRequest.
  /// Fills one-dimensional `wholes`.
  [[nodiscard]] Work gather(ArraysByKey wholes, std::uint64_t changes);
  /// Adds to sums(). The gradients are one-dimensional, in the dtype of the sums.
  void reduce(ArraysByKey gradients, double weight, std::uint64_t changes);
  /// Serves the other ranks until they need nothing more. After a local pass, that is until each
  /// has ended a pass.
  void serve(ShardRequest::Kind, std::uint64_t changes);

  /// Waits for the rounds so far. Call it before a slice is changed.
  void drain() const { latest_.wait(); }
  GradientSums& sums();
  bool overlaps() const { return overlaps_; }
  const Group& group() const { return group_; }

 private:
  Work start(std::function<void()> job);
  NegotiatedRound run_round(ShardRequest::Kind, std::uint64_t changes, const ArraysByKey& own = {},
                            double weight = 0);
  void all_gather(const std::set<ShardKey>&, const ArraysByKey& wanted) const;
  void reduce_scatter(const std::set<ShardKey>&, const ArraysByKey& gradients, double weight);
  std::shared_ptr<const LocalSlice> published(ShardKey) const;

  bool overlaps_;
  mutable std::mutex mutex_;  ///< Guards the next two.
  std::unordered_map<ShardKey, std::weak_ptr<const LocalSlice>> published_;
  std::size_t size_to_prune_at_ = 0;
  GradientSums sums_;
  Work latest_;
  Work latest_reduction_;
  Group group_;  ///< It is destroyed first, which ends the job that may be using the rest.
};

}  // namespace lockstep::detail
