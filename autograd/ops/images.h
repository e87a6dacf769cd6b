// Images have PyTorch's shape, [n, channels, height, width], but kernels want the channels last in
// memory. Results are views of that layout and element-wise ops keep it, so it is copied only once.
#pragma once

#include <lockstep/autograd/ops/support.h>

namespace lockstep::detail {

template <class Values>
Values channels_last(const Values& images) {
  return images.permute({0, 2, 3, 1}).contiguous();
}

template <class Values>
Values channels_first(const Values& images) {
  return images.permute({0, 3, 1, 2});
}

/// A vector for each channel, in a shape that broadcasts against `like`, [n, channels, ...].
Tensor per_channel(const Tensor& values, const Tensor& like);

void require_images(std::string_view op, const Tensor&);

/// Refuses sizes that make no sense.
Window make_window(std::string_view op, args::Size2d size, args::Size2d stride,
                   args::Size2d padding, args::Size2d dilation);

/// The shape of `images` with one pixel for each place of the window.
Shape windowed_shape(std::string_view op, const Shape& images, const Window&);

}  // namespace lockstep::detail
