#pragma once

#include <cstdint>
#include <span>

#include <lockstep/autograd/tensor.h>

namespace lockstep::train {

enum class Split { train, test };

/// Samples, stacked along dimension 0.
struct Batch {
  Tensor inputs;
  Tensor targets;
  std::int64_t size = 0;  ///< The number of samples.
};

/// Numbered samples, the same on every rank.
class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual std::int64_t size() const = 0;
  /// The samples with these numbers, in this order. There may be none.
  ///
  /// Each Loader calls it on a thread of its own, ahead of time, and may discard the result. So it
  /// must keep no state and make no collective call. It may draw from the default generator, which
  /// there is a separate one, set by the loader's seed, the step and the part of the batch.
  virtual Batch batch(std::span<const std::int64_t> indices) const = 0;
};

}  // namespace lockstep::train
