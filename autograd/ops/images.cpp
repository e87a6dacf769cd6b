#include <lockstep/autograd/ops/images.h>

namespace lockstep::detail {

Tensor per_channel(const Tensor& values, const Tensor& like) {
  Shape shape = values.shape();
  for (int dim = 2; dim < like.dim(); ++dim) shape.push_back(1);
  return values.reshape(shape);
}

void require_images(std::string_view op, const Tensor& images) {
  require_same_float(op, images);
  if (images.dim() != 4 || images.shape().erased(0).numel() == 0) {
    fail("{}: the input has shape {}, not [n, channels, height, width]", op, images.shape());
  }
}

Window make_window(std::string_view op, args::Size2d size, args::Size2d stride,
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

Shape slid_shape(std::string_view op, const Shape& images, const Window& window) {
  Shape shape = images;
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const std::int64_t reach = (window.size[axis] - 1) * window.dilation[axis] + 1;
    const std::int64_t room = images[2 + axis] + 2 * window.padding[axis] - reach;
    if (room < 0) {
      fail("{}: a window that spans {} does not fit in shape {} with padding {}", op, reach, images,
           window.padding[axis]);
    }
    shape[2 + axis] = room / window.stride[axis] + 1;
  }
  return shape;
}

}  // namespace lockstep::detail
