// The primitives of the composite convolution, which takes the few cases that convolution.cpp
// declines.
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/pixels.h>

namespace lockstep::detail::cpu {

void CpuKernels::im2col(const Window& window, const Array& images, const Output& patches) const {
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> in(images);
    const Images<T> out(patches);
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

void CpuKernels::col2im(const Window& window, const Array& patches, const Output& images) const {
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
