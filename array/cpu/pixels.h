// What the kernels that slide a window over images share.
#pragma once

#include <algorithm>
#include <type_traits>

#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {

template <class T>
void clear_image(const Images<T>& images, std::int64_t image) {
  if (images.pixel_stride == images.channels &&
      images.row_stride == images.width * images.channels) {
    std::fill_n(images.pixel(image, 0, 0), images.elements(), T{0});
    return;
  }
  for (std::int64_t row = 0; row < images.height; ++row) {
    for (std::int64_t column = 0; column < images.width; ++column) {
      std::fill_n(images.pixel(image, row, column), images.channels, T{0});
    }
  }
}

/// Calls visit(image, row, column) for each pixel of `outputs`. One thread takes a whole image,
/// after clearing it in `sums`, if that is given.
template <class T, class Visit>
void for_each_pixel(const Images<T>& outputs, const std::type_identity_t<Images<T>>* sums,
                    Visit visit) {
  for_each_item(outputs.count, outputs.elements(), [=](std::int64_t image) {
    if (sums != nullptr) clear_image(*sums, image);
    for (std::int64_t row = 0; row < outputs.height; ++row) {
      for (std::int64_t column = 0; column < outputs.width; ++column) visit(image, row, column);
    }
  });
}

/// Calls visit(tap, row, column, inside) for each tap of the window for one pixel of the output.
template <class T, class Visit>
void for_each_tap(const Window& window, const Images<T>& images, std::int64_t out_row,
                  std::int64_t out_column, Visit visit) {
  for (std::int64_t i = 0; i < window.size[0]; ++i) {
    const std::int64_t row =
        out_row * window.stride[0] - window.padding[0] + i * window.dilation[0];
    for (std::int64_t j = 0; j < window.size[1]; ++j) {
      const std::int64_t column =
          out_column * window.stride[1] - window.padding[1] + j * window.dilation[1];
      const bool inside = row >= 0 && row < images.height && column >= 0 && column < images.width;
      visit(i * window.size[1] + j, row, column, inside);
    }
  }
}

template <class T>
void add_scaled(T* sum, const T* added, T scale, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) sum[i] += added[i] * scale;
}

}  // namespace lockstep::detail::cpu
