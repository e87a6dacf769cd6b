// Max and average pooling. Channels lie last, so every inner loop is contiguous.
#include <limits>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/pixels.h>

namespace lockstep::detail::cpu {
namespace {

/// The pixels that give one pooled pixel.
struct Region {
  template <class T>
  Region(const Pooling& pooling, const Images<T>& full, const Images<T>& pooled, std::int64_t y,
         std::int64_t x)
      : rows(window_range(pooling, 0, y, full.height, pooled.height)),
        columns(window_range(pooling, 1, x, full.width, pooled.width)) {}

  template <class Visit>
  void for_each(Visit visit) const {
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for (std::int64_t column = columns.begin; column < columns.end; ++column) visit(row, column);
    }
  }

  WindowRange rows;
  WindowRange columns;
};

/// Calls visit(first, count) for groups of channels. A count that is known when compiling lets a
/// whole group stay in registers while a window passes.
template <class Visit>
void for_each_group(std::int64_t channels, Visit visit) {
  std::int64_t first = 0;
  for (; first + 32 <= channels; first += 32) visit(first, std::integral_constant<int, 32>());
  for (; first + 16 <= channels; first += 16) visit(first, std::integral_constant<int, 16>());
  for (; first + 8 <= channels; first += 8) visit(first, std::integral_constant<int, 8>());
  for (; first < channels; ++first) visit(first, std::integral_constant<int, 1>());
}

/// A tie goes to the first pixel, and NaN propagates, as in PyTorch.
template <class T, class Index>
void find_maxima(const Pooling& pooling, Images<T> in, Images<Index> where, Images<T> out) {
  for_each_pixel(out, nullptr, [=](auto image, auto y, auto x) {
    const Region region(pooling, in, out, y, x);
    for_each_group(in.channels, [&](std::int64_t first, auto count) {
      T* best = out.pixel(image, y, x) + first;
      Index* best_index = where.pixel(image, y, x) + first;
      const auto corner = static_cast<Index>(region.rows.begin * in.width + region.columns.begin);
#pragma omp simd
      for (int i = 0; i < count; ++i) {
        best[i] = -std::numeric_limits<T>::infinity();
        best_index[i] = corner;
      }
      region.for_each([&](std::int64_t row, std::int64_t column) {
        const T* value = in.pixel(image, row, column) + first;
        const auto place = static_cast<Index>(row * in.width + column);
#pragma omp simd
        for (int i = 0; i < count; ++i) {
          const T held = best[i];
          const Index held_index = best_index[i];
          const bool wins = value[i] > held || functor::is_nan(value[i]);
          best[i] = wins ? value[i] : held;
          best_index[i] = wins ? place : held_index;
        }
      });
    });
  });
}

/// `adds` is false where each pixel lies in exactly one window.
template <class T, bool adds>
void spread_to_maxima(const Pooling& pooling, Images<T> pooled, Images<std::int32_t> where,
                      Images<T> full) {
  for_each_pixel(pooled, adds ? &full : nullptr, [=](auto image, auto y, auto x) {
    const Region region(pooling, full, pooled, y, x);
    for_each_group(full.channels, [&](std::int64_t first, auto count) {
      const T* values = pooled.pixel(image, y, x) + first;
      const std::int32_t* indices = where.pixel(image, y, x) + first;
      region.for_each([&](std::int64_t row, std::int64_t column) {
        T* out = full.pixel(image, row, column) + first;
        const auto place = static_cast<std::int32_t>(row * full.width + column);
#pragma omp simd
        for (int i = 0; i < count; ++i) {
          const T value = values[i];
          const T share = indices[i] == place ? value : 0;
          out[i] = adds ? out[i] + share : share;
        }
      });
    });
  });
}

constexpr std::int64_t most_pixels_in_float = 64;

/// The mean of a large region, summed in double, since a float would drift.
template <class T>
void average_in_double(const Region& region, Images<T> full, std::int64_t image, T* mean) {
  const auto count = static_cast<double>(region.rows.counted * region.columns.counted);
  for (std::int64_t first = 0; first < full.channels; first += column_block) {
    const std::int64_t width = std::min(column_block, full.channels - first);
    std::array<double, column_block> totals;
    std::fill_n(totals.begin(), width, 0.0);
    region.for_each([&](std::int64_t row, std::int64_t column) {
      const T* values = full.pixel(image, row, column) + first;
#pragma omp simd
      for (std::int64_t i = 0; i < width; ++i) totals[i] += values[i];
    });
    for (std::int64_t i = 0; i < width; ++i) mean[first + i] = static_cast<T>(totals[i] / count);
  }
}

template <class T>
void average(const Pooling& pooling, Images<T> full, Images<T> pooled, bool transposed) {
  for_each_pixel(pooled, transposed ? &full : &pooled, [=](auto image, auto y, auto x) {
    const Region region(pooling, full, pooled, y, x);
    const std::int64_t count = region.rows.counted * region.columns.counted;
    T* mean = pooled.pixel(image, y, x);
    if (std::is_same_v<T, float> && !transposed && count > most_pixels_in_float) {
      return average_in_double(region, full, image, mean);
    }
    const T share = 1 / static_cast<T>(count);
    region.for_each([&](std::int64_t row, std::int64_t column) {
      T* part = full.pixel(image, row, column);
      add_scaled(transposed ? part : mean, transposed ? mean : part, share, full.channels);
    });
  });
}

void max_unpool(const Pooling& pooling, const Array& pooled, const Array& indices,
                const Output& images) {
  const Window& window = pooling.window;
  const bool partitions = !pooling.adaptive && window.stride == window.size &&
                          window.padding == Window::Pair{} &&
                          pooled.size(1) * window.size[0] == images.size(1) &&
                          pooled.size(2) * window.size[1] == images.size(2);
  for_real(images.dtype(), [&]<class T>() {
    const auto spread = partitions ? spread_to_maxima<T, false> : spread_to_maxima<T, true>;
    spread(pooling, Images<T>(pooled), Images<std::int32_t>(indices), Images<T>(images));
  });
}

}  // namespace

void CpuKernels::max_pool(const Pooling& pooling, const Array& images, const Output& indices,
                          const Output& output) const {
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> in(images);
    if (indices.dtype() == Dtype::int32) {
      find_maxima(pooling, in, Images<std::int32_t>(indices), Images<T>(output));
    } else {
      find_maxima(pooling, in, Images<std::int64_t>(indices), Images<T>(output));
    }
  });
}

void CpuKernels::average_pool(const Pooling& pooling, const Array& images,
                              const Output& output) const {
  for_real(images.dtype(),
           [&]<class T>() { average(pooling, Images<T>(images), Images<T>(output), false); });
}

void CpuKernels::average_pool_backward(const Pooling& pooling, const Array& pooled,
                                       const Output& images) const {
  for_real(images.dtype(),
           [&]<class T>() { average(pooling, Images<T>(images), Images<T>(pooled), true); });
}

/// With int32 indices, which fill a vector as float32 values do, and a backward with no scatter.
void offer_max_pool(OpKernels& kernels) {
  kernels.max_pool.offer([](const char* op, const Pooling& pooling, const Array& images,
                            const Shape& output) -> std::optional<Forward> {
    if (images.size(1) * images.size(2) > INT32_MAX) return std::nullopt;
    Forward result{empty_beside(images, output),
                   Array::empty(output, Dtype::int32, images.device())};
    launch(op, &Kernels::max_pool, pooling, images, Output(result.saved), Output(result.output));
    return result;
  });
  kernels.max_pool_backward.offer([](const char* op, const Pooling& pooling, const Array& grad,
                                     const Array& indices,
                                     const Shape& images) -> std::optional<Array> {
    if (indices.dtype() != Dtype::int32) return std::nullopt;
    Output result(empty_beside(grad, images));
    launch(op, max_unpool, pooling, grad.contiguous(), indices, result);
    return result;
  });
}

}  // namespace lockstep::detail::cpu
