// Kernels that slide a window over images. Channels lie last, so every inner loop is contiguous.
#include <limits>

#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/dispatch.h>
#include <lockstep/array/images.h>

namespace lockstep::detail::cpu {
namespace {

template <class T>
void clear_image(const Images<T>& images, std::int64_t image) {
  for (std::int64_t row = 0; row < images.height; ++row) {
    for (std::int64_t column = 0; column < images.width; ++column) {
      std::fill_n(images.pixel(image, row, column), images.channels, T{0});
    }
  }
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

template <class T>
void add_scaled(T* sum, const T* added, T scale, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) sum[i] += added[i] * scale;
}

/// The first of equals stays, and NaN beats every number.
template <class T>
void challenge(T* best, std::int64_t* best_place, const T* value, std::int64_t place,
               std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const T held = best[i];
    const std::int64_t held_place = best_place[i];
    const bool wins = value[i] > held || functor::is_nan(value[i]);
    best[i] = wins ? value[i] : held;
    best_place[i] = wins ? place : held_place;
  }
}

template <class T>
void average(const Pooling& pooling, Images<T> full, Images<T> pooled, bool transposed) {
  for_each_pixel(pooled, transposed ? &full : &pooled, [=](auto image, auto y, auto x) {
    const Span rows = span_of(pooling, 0, y, full.height, pooled.height);
    const Span columns = span_of(pooling, 1, x, full.width, pooled.width);
    const T share = 1 / static_cast<T>(rows.counted * columns.counted);
    T* mean = pooled.pixel(image, y, x);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for (std::int64_t column = columns.begin; column < columns.end; ++column) {
        T* part = full.pixel(image, row, column);
        add_scaled(transposed ? part : mean, transposed ? mean : part, share, full.channels);
      }
    }
  });
}

}  // namespace

void CpuKernels::unfold(const Window& window, const Array& images, const Output& patches) const {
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

void CpuKernels::max_pool(const Pooling& pooling, const Array& images, const Output& places,
                          const Output& output) const {
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> in(images);
    const Images<T> out(output);
    const Images<std::int64_t> where(places);
    for_each_pixel(out, nullptr, [=](auto image, auto y, auto x) {
      const Span rows = span_of(pooling, 0, y, in.height, out.height);
      const Span columns = span_of(pooling, 1, x, in.width, out.width);
      T* best = out.pixel(image, y, x);
      std::int64_t* best_place = where.pixel(image, y, x);
      std::fill_n(best, in.channels, -std::numeric_limits<T>::infinity());
      std::fill_n(best_place, in.channels, rows.begin * in.width + columns.begin);
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        for (std::int64_t column = columns.begin; column < columns.end; ++column) {
          challenge(best, best_place, in.pixel(image, row, column), row * in.width + column,
                    in.channels);
        }
      }
    });
  });
}

void CpuKernels::average_pool(const Pooling& pooling, const Array& images,
                              const Output& output) const {
  for_real(images.dtype(),
           [&]<class T>() { average(pooling, Images<T>(images), Images<T>(output), false); });
}

void CpuKernels::average_pool_transposed(const Pooling& pooling, const Array& pooled,
                                         const Output& images) const {
  for_real(images.dtype(),
           [&]<class T>() { average(pooling, Images<T>(images), Images<T>(pooled), true); });
}

}  // namespace lockstep::detail::cpu
