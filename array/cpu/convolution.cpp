// Convolution on the CPU: the im2col and col2im primitives, and direct depthwise convolution.
// Channels lie last in memory, so the inner loops run over them.
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/pixels.h>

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
void im2col_along_rows(const Window& window, Images<T> in, Images<T> out) {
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

/// Calls visit(image, pixel, tap's offset in a filter, result) for each product in a depthwise
/// convolution.
template <class T, class Visit>
void for_each_product(const Window& window, Images<T> in, Images<T> out,
                      const std::type_identity_t<Images<T>>* sums, Visit visit) {
  for_each_pixel(out, sums, [=](auto image, auto y, auto x) {
    for_each_tap(window, in, y, x, [&](auto tap, auto row, auto column, bool inside) {
      if (!inside) return;
      visit(image, in.pixel(image, row, column), tap * in.channels, out.pixel(image, y, x));
    });
  });
}

template <class T>
void add_products(T* sums, const T* a, const T* b, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) sums[i] += a[i] * b[i];
}

// Depthwise filters are [height, width, channels].
void depthwise(const Window& window, const Array& images, const Array& filters,
               const Output& results) {
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> out(results);
    for_each_product(window, Images<T>(images), out, &out,
                     [=, taps = filters.data<T>()](auto /*image*/, T* pixel, auto tap, T* result) {
                       add_products(result, pixel, taps + tap, out.channels);
                     });
  });
}

void depthwise_backward_input(const Window& window, const Array& results, const Array& filters,
                              const Output& images) {
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> in(images);
    for_each_product(window, in, Images<T>(results), &in,
                     [=, taps = filters.data<T>()](auto /*image*/, T* pixel, auto tap, T* result) {
                       add_products(pixel, result, taps + tap, in.channels);
                     });
  });
}

void depthwise_backward_weight(const Window& window, const Array& images, const Array& results,
                               const Output& filters) {
  // Each image has a partial sum of its own, so that threads do not change the order. Chunks of
  // pixels are summed in the images' dtype, and their sums in double.
  constexpr std::int64_t chunk = 256;
  const std::int64_t size = filters.numel();
  const std::int64_t pixels = results.size(1) * results.size(2);
  const Output partial(Array::empty({1, images.size(0), size}, images.dtype()));
  CpuKernels().fill(0, partial);
  const bool is_long = pixels > chunk;
  const Output shares = is_long ? Output(Array::empty(partial.shape(), Dtype::float64)) : partial;
  if (is_long) CpuKernels().fill(0, shares);
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> in(images);
    const Images<T> out(results);
    T* all_sums = partial.data<T>();
    double* totals = is_long ? shares.data<double>() : nullptr;
    for_each_pixel(out, nullptr, [=](auto image, auto y, auto x) {
      T* sums = all_sums + image * size;
      for_each_tap(window, in, y, x, [&](auto tap, auto row, auto column, bool inside) {
        if (!inside) return;
        add_products(sums + tap * in.channels, in.pixel(image, row, column), out.pixel(image, y, x),
                     in.channels);
      });
      const std::int64_t done = y * out.width + x + 1;
      if (is_long && (done % chunk == 0 || done == pixels)) {
        move_to_totals(sums, totals + image * size, size);
      }
    });
  });
  const Output sums(Array::empty(filters.shape(), shares.dtype()));
  CpuKernels().reduce(Reduce::sum, shares, sums);
  CpuKernels().copy(sums, filters);
}

bool is_depthwise(const ConvolutionParams& params) {
  return params.groups > 1 && params.weight[0] == params.groups && params.weight[1] == 1;
}

/// Runs depthwise() or depthwise_backward_input() on `images`, for a result of `shape`.
std::optional<Array> apply_depthwise(const char* op, decltype(&depthwise) kernel,
                                     const ConvolutionParams& params, const Array& images,
                                     const Array& weight, const Shape& shape) {
  if (!is_depthwise(params)) return std::nullopt;
  const Dtype dtype = params.tap_sum_dtype(images.dtype());
  const Array result = Array::empty(with_channels_last(shape), dtype, images.device());
  launch(op, kernel, params.window, channels_last(images.to(dtype)),
         weight.to(dtype).select(1, 0).permute({1, 2, 0}).contiguous(), Output(result));
  return channels_first(result).to(images.dtype());
}

}  // namespace

void CpuKernels::im2col(const Window& window, const Array& images, const Output& patches) const {
  for_real(images.dtype(), [&]<class T>() {
    const Images<T> in(images);
    const Images<T> out(patches);
    if (in.channels < 8) return im2col_along_rows(window, in, out);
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

void offer_depthwise(OpKernels& kernels) {
  kernels.convolution.offer(
      [](const char* op, const ConvolutionParams& params, const Array& input, const Array& weight) {
        return apply_depthwise(op, depthwise, params, input, weight, params.output);
      });
  kernels.convolution_backward_input.offer(
      [](const char* op, const ConvolutionParams& params, const Array& grad, const Array& weight) {
        return apply_depthwise(op, depthwise_backward_input, params, grad, weight, params.input);
      });
  kernels.convolution_backward_weight.offer([](const char* op, const ConvolutionParams& params,
                                               const Array& grad,
                                               const Array& input) -> std::optional<Array> {
    if (!is_depthwise(params)) return std::nullopt;
    const Array filters =
        empty_beside(grad, {1, params.weight[2], params.weight[3], params.groups});
    launch(op, depthwise_backward_weight, params.window, channels_last(input), channels_last(grad),
           Output(filters));
    return filters.permute({3, 0, 1, 2});
  });
}

}  // namespace lockstep::detail::cpu
