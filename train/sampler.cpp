#include <algorithm>
#include <numeric>

#include <lockstep/array/draw.h>
#include <lockstep/array/fail.h>
#include <lockstep/train/sampler.h>

namespace lockstep::train {

Sampler::Sampler(std::int64_t samples, SamplerOptions options)
    : samples_(samples), options_(options) {
  if (samples < 1 || options.batch_size < 1) {
    detail::fail("Sampler: cannot make batches of {} from {} samples", options.batch_size, samples);
  }
}

std::span<const std::int64_t> Sampler::part(std::int64_t step, int rank, int ranks) {
  if (step < 0 || rank < 0 || rank >= ranks) {
    detail::fail("Sampler: there is no step {} for rank {} of {}", step, rank, ranks);
  }
  enter(step / steps_per_epoch());
  const std::int64_t first = step % steps_per_epoch() * options_.batch_size;
  const std::int64_t length = std::min(options_.batch_size, samples_ - first);
  const auto start_of = [&](std::int64_t part) {
    return order_.begin() + first + part * (length / ranks) + std::min(part, length % ranks);
  };
  return {start_of(rank), start_of(rank + 1)};
}

void Sampler::enter(std::int64_t epoch) {
  if (epoch == epoch_) return;
  if (options_.shuffle) {
    // Epochs take streams from the top, since ranks take theirs from the bottom.
    const Generator generator(options_.seed, ~static_cast<std::uint64_t>(epoch));
    order_ = detail::random_permutation(samples_, generator).to_vector<std::int64_t>();
  } else {
    order_.resize(samples_);
    std::iota(order_.begin(), order_.end(), 0);
  }
  epoch_ = epoch;
}

}  // namespace lockstep::train
