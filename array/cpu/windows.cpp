// Kernels that slide a window over images. Channels lie last, so every inner loop is contiguous.
#include <limits>

#include <lockstep/array/cpu/backend.h>
#include <lockstep/array/cpu/parallel.h>
#include <lockstep/array/dispatch.h>
#include <lockstep/array/geometry.h>

namespace lockstep::detail::cpu {
namespace {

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

  T* pixel(std::int64_t image, std::int64_t row, std::int64_t column) const {
    return first + image * image_stride + row * row_stride + column * pixel_stride;
  }
  std::int64_t elements() const { return height * width * channels; }

  void clear(std::int64_t image) const {
    for (std::int64_t row = 0; row < height; ++row) {
      for (std::int64_t column = 0; column < width; ++column) {
        std::fill_n(pixel(image, row, column), channels, T{0});
      }
    }
  }

  T* first;
  std::int64_t count;
  std::int64_t height;
  std::int64_t width;
  std::int64_t channels;
  std::int64_t image_stride;
  std::int64_t row_stride;
  std::int64_t pixel_stride;
};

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
    if (sums != nullptr) sums->clear(image);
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

/// The rows, or the columns, that one window of a pooling covers.
struct Span {
  std::int64_t begin;
  std::int64_t end;
  std::int64_t counted;
};

Span span_of(const Pooling& pooling, std::size_t axis, std::int64_t place, std::int64_t size,
             std::int64_t pooled_size) {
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
