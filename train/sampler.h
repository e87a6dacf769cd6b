#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lockstep::train {

struct SamplerOptions {
  std::int64_t batch_size = 1;  ///< Over all ranks. The last batch of an epoch may be shorter.
  bool shuffle = true;
  std::uint64_t seed = 0;
  bool drop_last = false;  ///< Leave out that shorter batch.
};

struct DataPosition {
  std::int64_t epoch = 0;    ///< Counted from 0.
  std::int64_t step = 0;     ///< The next one, counted on through the epochs.
  std::int64_t samples = 0;  ///< In all steps before it, over all ranks.

  bool operator==(const DataPosition&) const = default;
};

/// Says which samples make the batch of each step. Steps count on through the epochs, so one number
/// is the whole position. The order of an epoch depends on the seed and the epoch alone.
class Sampler {
 public:
  Sampler(std::int64_t samples, SamplerOptions);

  std::int64_t steps_per_epoch() const {
    return (samples_per_epoch() - 1) / options_.batch_size + 1;
  }
  std::int64_t samples_per_epoch() const {
    return samples_ - (options_.drop_last ? samples_ % options_.batch_size : 0);
  }
  /// The number of samples in the step's batch.
  std::int64_t batch_size_at(std::int64_t step) const;
  /// Where a run stands when `step` is its next.
  DataPosition position_at(std::int64_t step) const;

  /// The rank-th contiguous part of the step's batch, valid until the next call. The parts are as
  /// even as they can be, with the longer ones first, and one may be empty.
  std::span<const std::int64_t> part(std::int64_t step, int rank, int ranks);

 private:
  /// The samples at these places in the epoch's order.
  std::span<const std::int64_t> order(std::int64_t epoch, std::int64_t begin, std::int64_t end);

  std::int64_t samples_;
  SamplerOptions options_;
  std::int64_t listed_epoch_ = -1;
  std::vector<std::int64_t> order_;  ///< A whole epoch where that is small, or else the last part.
};

}  // namespace lockstep::train
