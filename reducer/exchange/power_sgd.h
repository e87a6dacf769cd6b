#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <lockstep/array/core/event.h>
#include <lockstep/reducer/core/layout.h>
#include <lockstep/reducer/exchange/low_rank.h>

namespace lockstep::detail {

/// Wire::powersgd. It sums a whole step's float32 gradients in two small exchanges: matrices as
/// approximations of low rank, and the rest as they are.
///
/// What it remembers belongs to parameters and not to buckets, so the layout may change under it.
class PowerSgd {
 public:
  using State = std::map<std::string, Array>;
  struct Gradient {
    std::size_t parameter;
    Array values;  ///< Contiguous, on any device.
  };
  struct Step {
    std::vector<Gradient> gradients;
    EventHandle ready;
    double share;               ///< What this rank's gradients are multiplied by.
    std::vector<Array> others;  ///< The step's means that took another way.
  };

  PowerSgd(std::vector<NamedArray> parameters, int rank, Group);

  static bool carries(const Array& gradient) { return gradient.dtype() == Dtype::float32; }

  /// A collective, in place. A step with NaN or infinity anywhere is likely to be skipped, so
  /// nothing is remembered of it.
  void reduce(const Step&);
  void forget(std::size_t parameter) { memories_[parameter].reset(); }

  void save(State&) const;
  /// What save() wrote, if anything. Errors are dropped unless this very rank saved them, or each
  /// rank of a job that has been resized would send those of rank 0 again.
  PowerSgd restored_from(const State&) const;

 private:
  struct Parcel;

  /// The parameter as a matrix, if an approximation at least halves it.
  std::optional<Shape> matrix_shape(std::size_t parameter) const;
  LowRank& memory_of(std::size_t parameter, const Shape& matrix);
  std::vector<Parcel> lay_out(const Step&, Array& first, Array& second);

  std::vector<NamedArray> parameters_;
  std::int64_t rank_;
  Group group_;
  std::vector<std::optional<LowRank>> memories_;
};

}  // namespace lockstep::detail
