// im2col, col2im and pooling. Each thread gathers all the terms of one output element, so no
// atomics are needed.
#include <functional>
#include <limits>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/kernels.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cuda/grid.cuh>
#include <lockstep/array/cuda/kernels.h>

namespace lockstep::detail::cuda {
namespace {

struct Place {
  std::int64_t image;
  std::int64_t row;
  std::int64_t column;
  std::int64_t channel;
};

template <class T>
__device__ Place place_of(std::int64_t item, const Images<T>& images) {
  const std::int64_t pixel = item / images.channels;
  const std::int64_t line = pixel / images.width;
  return {line / images.height, line % images.height, pixel % images.width, item % images.channels};
}

template <class T>
__device__ T& element_at(const Images<T>& images, const Place& place) {
  return images.pixel(place.image, place.row, place.column)[place.channel];
}

/// The row or column of the image under one tap of the window at `place`.
__device__ std::int64_t under_tap(const Window& window, int axis, std::int64_t place,
                                  std::int64_t tap) {
  return place * window.stride[axis] - window.padding[axis] + tap * window.dilation[axis];
}

/// The inverse: which of the `places` puts that tap over this row or column, or -1 if none does.
__device__ std::int64_t place_over(const Window& window, int axis, std::int64_t covered,
                                   std::int64_t tap, std::int64_t places) {
  const std::int64_t distance = covered - under_tap(window, axis, 0, tap);
  if (distance < 0 || distance % window.stride[axis] != 0) return -1;
  const std::int64_t place = distance / window.stride[axis];
  return place < places ? place : -1;
}

template <class T>
__global__ void im2col_elements(std::int64_t count, Window window, Images<T> images,
                                Images<T> patches) {
  for (const std::int64_t item : thread_items(count)) {
    const Place at = place_of(item, patches);
    const std::int64_t tap = at.channel / images.channels;
    const Place from{at.image, under_tap(window, 0, at.row, tap / window.size[1]),
                     under_tap(window, 1, at.column, tap % window.size[1]),
                     at.channel % images.channels};
    const bool inside =
        from.row >= 0 && from.row < images.height && from.column >= 0 && from.column < images.width;
    element_at(patches, at) = inside ? element_at(images, from) : T{};
  }
}

template <class T>
__global__ void col2im_elements(std::int64_t count, Window window, Images<T> patches,
                                Images<T> images) {
  for (const std::int64_t item : thread_items(count)) {
    const Place at = place_of(item, images);
    T sum = 0;
    for (std::int64_t i = 0; i < window.size[0]; ++i) {
      const std::int64_t y = place_over(window, 0, at.row, i, patches.height);
      for (std::int64_t j = 0; y >= 0 && j < window.size[1]; ++j) {
        const std::int64_t x = place_over(window, 1, at.column, j, patches.width);
        const std::int64_t channel = (i * window.size[1] + j) * images.channels + at.channel;
        if (x >= 0) sum += element_at(patches, {at.image, y, x, channel});
      }
    }
    element_at(images, at) = sum;
  }
}

/// A pooling, with the images on both sides of it.
template <class T>
struct Pool {
  __device__ WindowRange rows_under(std::int64_t y) const {
    return window_range(pooling, 0, y, full.height, pooled.height);
  }
  __device__ WindowRange columns_under(std::int64_t x) const {
    return window_range(pooling, 1, x, full.width, pooled.width);
  }

  Pooling pooling;
  Images<T> full;
  Images<T> pooled;
};

/// The inverse of window_range(): the places whose windows cover one row or column.
__device__ StridedRange places_over(const Pooling& pooling, int axis, std::int64_t covered,
                                    std::int64_t size, std::int64_t pooled_size) {
  if (pooling.adaptive) {
    return {covered * pooled_size / size, divide_up((covered + 1) * pooled_size, size), 1};
  }
  const Window& window = pooling.window;
  const std::int64_t padded = covered + window.padding[axis];
  const std::int64_t earliest_start = std::max<std::int64_t>(padded - window.size[axis] + 1, 0);
  return {divide_up(earliest_start, window.stride[axis]),
          std::min(padded / window.stride[axis] + 1, pooled_size), 1};
}

/// A tie goes to the first pixel, and NaN propagates, as in PyTorch.
template <class T>
__global__ void pool_maxima(std::int64_t count, Pool<T> pool, Images<std::int64_t> places) {
  for (const std::int64_t item : thread_items(count)) {
    const Place at = place_of(item, pool.pooled);
    const WindowRange rows = pool.rows_under(at.row);
    const WindowRange columns = pool.columns_under(at.column);
    T best = -std::numeric_limits<T>::infinity();
    std::int64_t best_index = rows.begin * pool.full.width + columns.begin;
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for (std::int64_t column = columns.begin; column < columns.end; ++column) {
        const T value = element_at(pool.full, {at.image, row, column, at.channel});
        if (value > best || functor::is_nan(value)) {
          best = value;
          best_index = row * pool.full.width + column;
        }
      }
    }
    element_at(pool.pooled, at) = best;
    element_at(places, at) = best_index;
  }
}

template <class T>
__global__ void pool_means(std::int64_t count, Pool<T> pool) {
  for (const std::int64_t item : thread_items(count)) {
    const Place at = place_of(item, pool.pooled);
    const WindowRange rows = pool.rows_under(at.row);
    const WindowRange columns = pool.columns_under(at.column);
    double sum = 0;  // A window may cover a whole image, over which a float would drift.
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      for (std::int64_t column = columns.begin; column < columns.end; ++column) {
        sum += element_at(pool.full, {at.image, row, column, at.channel});
      }
    }
    element_at(pool.pooled, at) =
        static_cast<T>(sum / static_cast<double>(rows.counted * columns.counted));
  }
}

template <class T>
__global__ void spread_means(std::int64_t count, Pool<T> pool) {
  for (const std::int64_t item : thread_items(count)) {
    const Place at = place_of(item, pool.full);
    const StridedRange ys =
        places_over(pool.pooling, 0, at.row, pool.full.height, pool.pooled.height);
    const StridedRange xs =
        places_over(pool.pooling, 1, at.column, pool.full.width, pool.pooled.width);
    T sum = 0;
    for (const std::int64_t y : ys) {
      for (const std::int64_t x : xs) {
        const T share =
            1 / static_cast<T>(pool.rows_under(y).counted * pool.columns_under(x).counted);
        sum += element_at(pool.pooled, {at.image, y, x, at.channel}) * share;
      }
    }
    element_at(pool.full, at) = sum;
  }
}

/// A pixel's gradient is that of the windows which chose it.
template <class T>
__global__ void spread_maxima(std::int64_t count, Pool<T> pool, Images<std::int64_t> places) {
  for (const std::int64_t item : thread_items(count)) {
    const Place at = place_of(item, pool.full);
    const StridedRange ys =
        places_over(pool.pooling, 0, at.row, pool.full.height, pool.pooled.height);
    const StridedRange xs =
        places_over(pool.pooling, 1, at.column, pool.full.width, pool.pooled.width);
    double sum = 0;
    for (const std::int64_t y : ys) {
      for (const std::int64_t x : xs) {
        const Place window{at.image, y, x, at.channel};
        if (element_at(places, window) != at.row * pool.full.width + at.column) continue;
        sum += element_at(pool.pooled, window);
      }
    }
    element_at(pool.full, at) = static_cast<T>(sum);
  }
}

Array run_max_pool_backward(Queue& queue, const char* op, const Pooling& pooling,
                            const Array& given_grad, const Array& given_places,
                            const Shape& images) {
  const Array grad = given_grad.contiguous();
  const Array places = given_places.contiguous();
  Array sums = empty_beside(grad, images);
  queue.run(op, bytes_of(grad, places, sums), [&] {
    for_real(grad.dtype(), [&]<class T>() {
      launch_items(queue, spread_maxima<T>, sums.numel(),
                   Pool<T>{pooling, Images<T>(sums), Images<T>(grad)},
                   Images<std::int64_t>(places));
    });
  });
  return sums;
}

/// The images with 16 bytes of channels as one element, if every pixel consists of such vectors.
std::optional<Images<uint4>> in_vectors(const Array& array) {
  Images<uint4> images(array);
  for (std::int64_t* count :
       {&images.channels, &images.image_stride, &images.row_stride, &images.pixel_stride}) {
    if (*count % vector_length(array) != 0) return std::nullopt;
    *count /= vector_length(array);
  }
  return is_vector_aligned(array) ? std::optional(images) : std::nullopt;
}

}  // namespace

void offer_max_pool(OpKernels& kernels, Queue& queue) {
  kernels.max_pool_backward.offer(std::bind_front(run_max_pool_backward, std::ref(queue)));
}

void CudaKernels::im2col(const Window& window, const Array& images, const Output& patches) const {
  if (const auto from = in_vectors(images), to = in_vectors(patches); from && to) {
    return launch_items(queue_, im2col_elements<uint4>, patches.numel() / vector_length(patches),
                        window, *from, *to);
  }
  for_word(images.dtype(), [&]<class Word>() {
    launch_items(queue_, im2col_elements<Word>, patches.numel(), window, Images<Word>(images),
                 Images<Word>(patches));
  });
}

void CudaKernels::col2im(const Window& window, const Array& patches, const Output& images) const {
  for_real(images.dtype(), [&]<class T>() {
    launch_items(queue_, col2im_elements<T>, images.numel(), window, Images<T>(patches),
                 Images<T>(images));
  });
}

void CudaKernels::max_pool(const Pooling& pooling, const Array& images, const Output& places,
                           const Output& output) const {
  for_real(images.dtype(), [&]<class T>() {
    launch_items(queue_, pool_maxima<T>, output.numel(),
                 Pool<T>{pooling, Images<T>(images), Images<T>(output)},
                 Images<std::int64_t>(places));
  });
}

void CudaKernels::average_pool(const Pooling& pooling, const Array& images,
                               const Output& output) const {
  for_real(images.dtype(), [&]<class T>() {
    launch_items(queue_, pool_means<T>, output.numel(),
                 Pool<T>{pooling, Images<T>(images), Images<T>(output)});
  });
}

void CudaKernels::average_pool_backward(const Pooling& pooling, const Array& pooled,
                                        const Output& images) const {
  for_real(images.dtype(), [&]<class T>() {
    launch_items(queue_, spread_means<T>, images.numel(),
                 Pool<T>{pooling, Images<T>(images), Images<T>(pooled)});
  });
}

}  // namespace lockstep::detail::cuda
