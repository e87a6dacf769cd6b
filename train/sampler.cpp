#include <algorithm>
#include <numeric>

#include <lockstep/array/backend/draw.h>
#include <lockstep/base/fail.h>
#include <lockstep/train/core/permutation.h>
#include <lockstep/train/sampler.h>

namespace lockstep::train {

Sampler::Sampler(std::int64_t samples, SamplerOptions options)
    : samples_(samples), options_(options) {
  if (samples < (options.drop_last ? options.batch_size : 1) || options.batch_size < 1) {
    detail::fail("Sampler: cannot make batches of {} from {} samples", options.batch_size, samples);
  }
}

std::span<const std::int64_t> Sampler::part(std::int64_t step, int rank, int ranks) {
  if (step < 0 || rank < 0 || rank >= ranks) {
    detail::fail("Sampler: there is no step {} for rank {} of {}", step, rank, ranks);
  }
  const std::int64_t first = step % steps_per_epoch() * options_.batch_size;
  const std::int64_t length = batch_size_at(step);
  const auto start_of = [&](std::int64_t part) {
    return first + part * (length / ranks) + std::min(part, length % ranks);
  };
  return order(step / steps_per_epoch(), start_of(rank), start_of(rank + 1));
}

std::int64_t Sampler::batch_size_at(std::int64_t step) const {
  return std::min(options_.batch_size, samples_ - step % steps_per_epoch() * options_.batch_size);
}

DataPosition Sampler::position_at(std::int64_t step) const {
  if (step < 0) detail::fail("Sampler: there is no step {}", step);
  const std::int64_t epoch = step / steps_per_epoch();
  return {epoch, step,
          epoch * samples_per_epoch() + step % steps_per_epoch() * options_.batch_size};
}

std::span<const std::int64_t> Sampler::order(std::int64_t epoch, std::int64_t begin,
                                             std::int64_t end) {
  // Up to this many samples, the order is a shuffled list. Changing the limit would change the
  // order in runs that are resumed.
  constexpr std::int64_t most_listed = 1 << 22;
  // Epochs number their random streams down from 2^64 - 1, clear of the ranks' streams from 0 up.
  const auto stream = ~static_cast<std::uint64_t>(epoch);

  if (options_.shuffle && samples_ <= most_listed) {
    if (epoch != listed_epoch_) {
      const Generator generator(options_.seed, stream);
      order_ = detail::random_permutation(samples_, generator).to_vector<std::int64_t>();
      listed_epoch_ = epoch;
    }
    return {order_.begin() + begin, order_.begin() + end};
  }

  order_.resize(end - begin);
  std::iota(order_.begin(), order_.end(), begin);
  if (options_.shuffle) {
    const detail::ComputedPermutation shuffled(samples_, {options_.seed, stream});
    std::ranges::transform(order_, order_.begin(), shuffled);
  }
  return order_;
}

}  // namespace lockstep::train
