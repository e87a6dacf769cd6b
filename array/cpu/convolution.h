// The CPU's two algorithms for dense convolution, between which convolution.cpp chooses.
//
// Both work on volumes [n, depth, height, width, channels], of which images are the case with a
// depth of 1. A voxel's channels are contiguous. Weights are contiguous [channels out, channels in,
// depth, height, width].
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include <lockstep/array/backend/kernels.h>

namespace lockstep::detail::cpu {

/// How the window slides along one axis.
struct WindowAxis {
  std::int64_t taps;
  std::int64_t stride;
  std::int64_t padding;
  std::int64_t dilation;
};

/// Along the depth, the height and the width.
using VolumeWindow = std::array<WindowAxis, 3>;

/// For float32 and float64, and any window.
namespace direct {
void forward(const VolumeWindow&, const Array& input, const Array& weight, const Output&);
void backward_input(const VolumeWindow&, const Array& grad, const Array& weight, const Output&);
void backward_weight(const VolumeWindow&, const Array& grad, const Array& input, const Output&);
}  // namespace direct

/// Each returns whether its result is finite. If not, a NaN or an infinity has spread beyond the
/// windows that hold it, and the result must be computed again directly.
namespace winograd {
/// Whether it can compute this convolution, and would be the faster. `output` is a volume's shape.
bool suits(const VolumeWindow&, Dtype, const Shape& weight, const Shape& output);
bool forward(const VolumeWindow&, const Array& input, const Array& weight, const Output&);
bool backward_input(const VolumeWindow&, const Array& grad, const Array& weight, const Output&);
bool backward_weight(const VolumeWindow&, const Array& grad, const Array& input, const Output&);
}  // namespace winograd

/// Overwrites `sum` with the sum of the parts from `begin` up to `end`.
using SumOfParts = std::function<void(std::int64_t begin, std::int64_t end, const Output& sum)>;

/// The sum of `count` parts, such as the contributions of some pixels to a weight's gradient.
/// Ranges of parts are summed apart and then pairwise, so that threads can share the work and
/// rounding errors do not pile up. The shapes alone fix those ranges, and with them the bits.
void sum_parts(std::int64_t count, const SumOfParts&, const Output& contiguous_sum);

}  // namespace lockstep::detail::cpu
