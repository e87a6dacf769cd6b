// What convolution and pooling share: the checks on a sliding window, and the shape that it gives.
//
// Images have PyTorch's shape, [n, channels, height, width], but kernels want the channels last in
// memory. Results are views of that layout and element-wise ops keep it, so it is copied only once.
// Kernels take images alone, so signals and volumes are made into those.
#pragma once

#include <algorithm>

#include <lockstep/autograd/ops/support.h>

namespace lockstep::detail {

/// Refuses all but [n, channels] followed by `dims` more sizes.
inline void require_spatial(std::string_view op, const Tensor& input, int dims) {
  require_same_float(op, input);
  if (input.dim() == dims + 2 && input.shape().erased(0).numel() > 0) return;
  constexpr std::array names{"length", "height, width", "depth, height, width"};
  fail("{}: the input has shape {}, not [n, channels, {}]", op, input.shape(), names.at(dims - 1));
}

inline Window make_window(std::string_view op, args::Size2d size, args::Size2d stride,
                          args::Size2d padding, args::Size2d dilation) {
  constexpr std::int64_t most = 1 << 30;  // Keeps every product of two of these from overflowing.
  const auto pair = [&](std::string_view what, args::Size2d given, std::int64_t least) {
    if (std::min(given.height, given.width) < least || std::max(given.height, given.width) > most) {
      fail("{}: the {} must be from {} to {}, not ({}, {})", op, what, least, most, given.height,
           given.width);
    }
    return Window::Pair{given.height, given.width};
  };
  return {pair("window", size, 1), pair("stride", stride, 1), pair("padding", padding, 0),
          pair("dilation", dilation, 1)};
}

/// The number of positions of the window along one axis of size `length`.
inline std::int64_t window_count(std::string_view op, const Shape& input, std::int64_t length,
                                 const Window& window, std::size_t axis, bool ceil_mode = false) {
  const std::int64_t stride = window.stride[axis];
  const std::int64_t padding = window.padding[axis];
  const std::int64_t reach = (window.size[axis] - 1) * window.dilation[axis] + 1;
  const std::int64_t room = length + 2 * padding - reach + (ceil_mode ? stride - 1 : 0);
  if (room < 0) {
    fail("{}: a window that spans {} does not fit in shape {} with padding {}", op, reach, input,
         padding);
  }
  // No window starts in the padding at the end.
  return (ceil_mode ? std::min(room, length + padding - 1) : room) / stride + 1;
}

/// The shape of `images` with one pixel for each position of the window.
inline Shape windowed_shape(std::string_view op, const Shape& images, const Window& window,
                            bool ceil_mode = false) {
  return {images[0], images[1], window_count(op, images, images[2], window, 0, ceil_mode),
          window_count(op, images, images[3], window, 1, ceil_mode)};
}

inline args::Size2d plane_of(args::Size3d size) { return {size.height, size.width}; }

/// The planes of volumes, as [n depth, channels, height, width]. With the channels last in memory,
/// this and its inverse are views.
inline Tensor planes_of(const Tensor& volumes) { return volumes.transpose(1, 2).flatten(0, 1); }
inline Tensor volumes_of(const Tensor& planes, std::int64_t count, std::int64_t depth) {
  return planes.unflatten(0, {count, depth}).transpose(1, 2);
}

}  // namespace lockstep::detail
