// Patches of images, as the rows of a matrix. Channels lie last.
#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/pixels.h>
#include <lockstep/array/dispatch.h>

namespace lockstep::detail::cpu {
namespace {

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

/// With too few channels for a vector, the long loop is the one along a row of the image.
template <class T>
void unfold_along_rows(const Window& window, Images<T> in, Images<T> out) {
  parallel_for(out.count, grain_for(out.elements()), [=](std::int64_t begin, std::int64_t end) {
    const std::int64_t step = window.stride[1];
    for (std::int64_t image = begin; image < end; ++image) clear_image(out, image);
    for (std::int64_t line = begin * out.height; line < end * out.height; ++line) {
      const std::int64_t image = line / out.height;
      const std::int64_t y = line % out.height;
      for_each_tap(window, in, y, 0, [&](auto tap, auto row, std::int64_t left, bool /*inside*/) {
        if (row < 0 || row >= in.height || left >= in.width) return;
        const std::int64_t first = divide_up(std::max<std::int64_t>(-left, 0), step);
        const std::int64_t last = std::min(out.width, divide_up(in.width - left, step));
        for (std::int64_t c = 0; c < in.channels; ++c) {
          T* copies = out.pixel(image, y, 0) + tap * in.channels + c;
          const T* originals = in.pixel(image, row, 0) + c;
#pragma GCC unroll 4
          for (std::int64_t x = first; x < last; ++x) {
            copies[x * out.pixel_stride] = originals[(left + x * step) * in.pixel_stride];
          }
        }
      });
    }
  });
}

}  // namespace

void CpuKernels::unfold(const Window& window, const Array& images, const Output& patches) const {
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> in(images);
    const Images<T> out(patches);
    if (in.channels < 8) return unfold_along_rows(window, in, out);
    for_each_pixel(out, nullptr, [=](auto image, auto y, auto x) {
      for_each_tap(window, in, y, x, [&](auto tap, auto row, auto column, bool inside) {
        T* copy = out.pixel(image, y, x) + tap * in.channels;
        const T* original = in.pixel(image, inside ? row : 0, inside ? column : 0);
#pragma omp simd
        for (std::int64_t c = 0; c < in.channels; ++c) copy[c] = inside ? original[c] : 0;
      });
    });
  });
}

void CpuKernels::fold(const Window& window, const Array& patches, const Output& images) const {
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> in(patches);
    const Images<T> out(images);
    for_each_pixel(in, &out, [=](auto image, auto y, auto x) {
      for_each_tap(window, out, y, x, [&](auto tap, auto row, auto column, bool inside) {
        if (!inside) return;
        add_scaled(out.pixel(image, row, column), in.pixel(image, y, x) + tap * out.channels, T{1},
                   out.channels);
      });
    });
  });
}

}  // namespace lockstep::detail::cpu
