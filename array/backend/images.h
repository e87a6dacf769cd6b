// Where pixels and pooling windows lie, on every device.
#pragma once

#include <algorithm>
#include <cstdint>

#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/core/geometry.h>

namespace lockstep::detail {

/// [n, height, width, ...], in which all that follows the width is contiguous "channels".
template <class T>
struct Images {
  explicit Images(const Array& array)
      : first(array.data<T>()),
        count(array.size(0)),
        height(array.size(1)),
        width(array.size(2)),
        channels(array.shape().slice(3, array.dim()).numel()),
        image_stride(array.stride(0)),
        row_stride(array.stride(1)),
        pixel_stride(array.stride(2)) {}

  constexpr T* pixel(std::int64_t image, std::int64_t row, std::int64_t column) const {
    return first + image * image_stride + row * row_stride + column * pixel_stride;
  }
  /// In one image.
  constexpr std::int64_t elements() const { return height * width * channels; }

  T* first;
  std::int64_t count;
  std::int64_t height;
  std::int64_t width;
  std::int64_t channels;
  std::int64_t image_stride;
  std::int64_t row_stride;
  std::int64_t pixel_stride;
};

/// The rows, or the columns, that one window of a pooling covers.
struct Reach {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t counted;
};

constexpr Reach reach_of(const Pooling& pooling, std::size_t axis, std::int64_t place,
                         std::int64_t size, std::int64_t pooled_size) {
  if (pooling.adaptive) {
    const std::int64_t begin = place * size / pooled_size;
    const std::int64_t end = divide_up((place + 1) * size, pooled_size);
    return {begin, end, end - begin};
  }
  const Window& window = pooling.window;
  const std::int64_t start = place * window.stride[axis] - window.padding[axis];
  const std::int64_t begin = std::max<std::int64_t>(start, 0);
  const std::int64_t end = std::min(start + window.size[axis], size);
  return {begin, end, pooling.count_padding ? window.size[axis] : end - begin};
}

}  // namespace lockstep::detail
