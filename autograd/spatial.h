// Convolution, pooling and resampling, of signals [n, channels, length], images [n, channels,
// height, width] and volumes [n, channels, depth, height, width]. Names and meanings follow
// PyTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep {

enum class PaddingMode { zeros, reflect, replicate, circular };

// ---- convolution --------------------------------------------------------------------------------

struct Conv1dOptions {
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
  std::int64_t groups = 1;
  bool same_padding = false;  ///< PyTorch's padding="same", in place of `padding`.
  PaddingMode padding_mode = PaddingMode::zeros;
};

struct Conv2dOptions {
  args::Size2d stride = 1;
  args::Size2d padding = 0;
  args::Size2d dilation = 1;
  std::int64_t groups = 1;
  bool same_padding = false;  ///< PyTorch's padding="same", in place of `padding`.
  PaddingMode padding_mode = PaddingMode::zeros;
};

struct Conv3dOptions {
  args::Size3d stride = 1;
  args::Size3d padding = 0;
  args::Size3d dilation = 1;
  std::int64_t groups = 1;
  bool same_padding = false;  ///< PyTorch's padding="same", in place of `padding`.
  PaddingMode padding_mode = PaddingMode::zeros;
};

struct ConvTranspose1dOptions {
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t output_padding = 0;
  std::int64_t dilation = 1;
  std::int64_t groups = 1;
};

struct ConvTranspose2dOptions {
  args::Size2d stride = 1;
  args::Size2d padding = 0;
  args::Size2d output_padding = 0;
  args::Size2d dilation = 1;
  std::int64_t groups = 1;
};

struct ConvTranspose3dOptions {
  args::Size3d stride = 1;
  args::Size3d padding = 0;
  args::Size3d output_padding = 0;
  args::Size3d dilation = 1;
  std::int64_t groups = 1;
};

Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
              Conv1dOptions = {});
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
              Conv2dOptions = {});
Tensor conv3d(const args::Operand& input, const Tensor& weight, const Tensor& bias = {},
              Conv3dOptions = {});
Tensor conv_transpose1d(const args::Operand& input, const Tensor& weight, const Tensor& bias = {},
                        ConvTranspose1dOptions = {});
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {},
                        ConvTranspose2dOptions = {});
Tensor conv_transpose3d(const args::Operand& input, const Tensor& weight, const Tensor& bias = {},
                        ConvTranspose3dOptions = {});

// ---- pooling ------------------------------------------------------------------------------------

struct Pool2dOptions {
  std::optional<args::Size2d> stride = {};  ///< The size of the window, unless given.
  args::Size2d padding = 0;
  bool count_include_pad = true;  ///< Whether padding counts in the divisor of an average.
  bool ceil_mode = false;         ///< Whether a last window that does not quite fit is kept.
};

struct Pool1dOptions {
  std::optional<std::int64_t> stride = {};
  std::int64_t padding = 0;
  bool count_include_pad = true;
  bool ceil_mode = false;
};

struct Pool3dOptions {
  std::optional<args::Size3d> stride = {};
  args::Size3d padding = 0;
  bool count_include_pad = true;
  bool ceil_mode = false;
};

Tensor max_pool1d(const args::Operand&, std::int64_t window, Pool1dOptions = {});
Tensor avg_pool1d(const args::Operand&, std::int64_t window, Pool1dOptions = {});
Tensor adaptive_max_pool1d(const args::Operand&, std::int64_t output_size);
Tensor adaptive_avg_pool1d(const args::Operand&, std::int64_t output_size);

Tensor max_pool2d(const Tensor&, args::Size2d window, Pool2dOptions = {});
Tensor avg_pool2d(const Tensor&, args::Size2d window, Pool2dOptions = {});
Tensor adaptive_max_pool2d(const Tensor&, args::Size2d output_size);
Tensor adaptive_avg_pool2d(const Tensor&, args::Size2d output_size);

Tensor max_pool3d(const args::Operand&, args::Size3d window, Pool3dOptions = {});
Tensor avg_pool3d(const args::Operand&, args::Size3d window, Pool3dOptions = {});
Tensor adaptive_max_pool3d(const args::Operand&, args::Size3d output_size);
Tensor adaptive_avg_pool3d(const args::Operand&, args::Size3d output_size);

// ---- resampling ---------------------------------------------------------------------------------

enum class InterpolationMode {
  nearest,
  nearest_exact,
  linear,  ///< PyTorch's linear, bilinear and trilinear.
  cubic,
  area,
};

/// Give a size or a scale factor: one for all the dimensions after the channels, or one for each.
struct InterpolateOptions {
  std::vector<std::int64_t> size = {};
  std::vector<double> scale_factor = {};
  InterpolationMode mode = InterpolationMode::nearest;
  bool align_corners = false;
  bool antialias = false;  ///< When shrinking, widen the filter to match, as Pillow does.
};

Tensor interpolate(const args::Operand&, const InterpolateOptions&);

struct GridSampleOptions {
  InterpolationMode mode = InterpolationMode::linear;  ///< Or nearest.
  /// replicate is PyTorch's "border", and reflect its "reflection".
  PaddingMode padding_mode = PaddingMode::zeros;
  bool align_corners = false;
};

/// Samples images at `grid` [n, height, width, 2], or volumes at [n, depth, height, width, 3]. The
/// coordinates go from -1 to 1, and the one along the width comes first.
Tensor grid_sample(const args::Operand&, const Tensor& grid, GridSampleOptions = {});

/// [..., channels factor^2, height, width] to [..., channels, height factor, width factor].
Tensor pixel_shuffle(const args::Operand&, std::int64_t factor);
Tensor pixel_unshuffle(const args::Operand&, std::int64_t factor);

}  // namespace lockstep
