// Direct depthwise convolution. Channels lie last in memory, so the inner loops run over them.
#include <array>
#include <vector>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/dispatch.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

/// One term of a sum: the offsets of a pixel in its image, and of a tap in the filters, which are
/// [height, width, channels].
struct TapLink {
  std::int64_t pixel;
  std::int64_t tap;
};

/// For each row, or each column, of the result: its terms along that axis.
using AxisLinks = std::vector<std::vector<TapLink>>;

/// The result is the convolution's output, or if `is_backward` its input.
std::array<AxisLinks, 2> links_of(const Window& window, const Shape& input, const Shape& output,
                                  bool is_backward) {
  const Shape strides = contiguous_strides(is_backward ? output : input);
  std::array<AxisLinks, 2> links;
  for (std::size_t axis = 0; axis < 2; ++axis) {
    links[axis].resize((is_backward ? input : output)[1 + axis]);
    const std::int64_t tap_stride = input[3] * (axis == 0 ? window.size[1] : 1);
    for (std::int64_t out = 0; out < output[1 + axis]; ++out) {
      for (std::int64_t tap = 0; tap < window.size[axis]; ++tap) {
        const std::int64_t in =
            out * window.stride[axis] - window.padding[axis] + tap * window.dilation[axis];
        if (in < 0 || in >= input[1 + axis]) continue;
        links[axis][is_backward ? in : out].push_back(
            {(is_backward ? out : in) * strides[1 + axis], tap * tap_stride});
      }
    }
  }
  return links;
}

/// Calls visit<width>(first) for blocks of channels, whose fixed width lets them stay in registers.
template <int width, class Visit>
void for_each_channel_block(std::int64_t first, std::int64_t channels, const Visit& visit) {
  for (; first + width <= channels; first += width) visit.template operator()<width>(first);
  if constexpr (width > 1)
    for_each_channel_block<width == 8 ? 1 : width / 2>(first, channels, visit);
}

/// sums[i] += a[i] b[i]
template <int width, class T>
void add_products(T* __restrict sums, const T* a, const T* b) {
#pragma omp simd
  for (int i = 0; i < width; ++i) sums[i] += a[i] * b[i];
}

template <class T>
void sum_linked(const std::array<AxisLinks, 2>& links, const Array& source, const Array& filters,
                const Output& result) {
  const Images<T> from(source);
  const Images<T> to(result);
  for_each_item(to.count * to.height, to.width * to.channels,
                [=, &links, taps = filters.data<T>()](std::int64_t line) {
                  const T* image = from.pixel(line / to.height, 0, 0);
                  const std::vector<TapLink>& rows = links[0][line % to.height];
                  T* pixel = to.first + line * to.width * to.channels;
                  for (const std::vector<TapLink>& columns : links[1]) {
                    for_each_channel_block<64>(0, to.channels, [&]<int width>(std::int64_t first) {
                      std::array<T, width> sums{};
                      for (const TapLink row : rows) {
                        for (const TapLink column : columns) {
                          add_products<width>(sums.data(), image + row.pixel + column.pixel + first,
                                              taps + row.tap + column.tap + first);
                        }
                      }
                      std::ranges::copy(sums, pixel + first);
                    });
                    pixel += to.channels;
                  }
                });
}

template <bool is_backward>
void depthwise(const Window& window, const Array& source, const Array& filters,
               const Output& result) {
  const auto links = links_of(window, (is_backward ? result : source).shape(),
                              (is_backward ? source : result).shape(), is_backward);
  for_real(source.dtype(), [&]<class T>() { sum_linked<T>(links, source, filters, result); });
}

/// Each image has a row of `shares`, so that threads do not change the order. Chunks of pixels are
/// summed in T, and their sums in double.
template <class T>
void sum_filter_shares(const std::array<AxisLinks, 2>& links, const Images<T>& in,
                       const Images<T>& out, const Output& shares) {
  constexpr std::int64_t chunk = 256;
  for_each_item(
      out.count, out.elements(),
      [=, &links, size = shares.size(2), totals = shares.data<double>()](std::int64_t image) {
        std::vector<T> sums(size);
        const T* grad = out.pixel(image, 0, 0);
        std::int64_t done = 0;
        for (const std::vector<TapLink>& rows : links[0]) {
          for (const std::vector<TapLink>& columns : links[1]) {
            for_each_channel_block<64>(0, in.channels, [&]<int width>(std::int64_t first) {
              for (const TapLink row : rows) {
                for (const TapLink column : columns) {
                  add_products<width>(sums.data() + row.tap + column.tap + first,
                                      in.pixel(image, 0, 0) + row.pixel + column.pixel + first,
                                      grad + first);
                }
              }
            });
            grad += out.channels;
            if (++done % chunk == 0) move_to_totals(sums.data(), totals + image * size, size);
          }
        }
        move_to_totals(sums.data(), totals + image * size, size);
      });
}

void depthwise_backward_weight(const Window& window, const Array& images, const Array& results,
                               const Output& filters) {
  const Output shares(Array::empty({1, images.size(0), filters.numel()}, Dtype::float64));
  CpuKernels().fill(0, shares);
  const auto links = links_of(window, images.shape(), results.shape(), false);
  for_real(images.dtype(), [&]<class T>() {
    sum_filter_shares(links, Images<T>(images), Images<T>(results), shares);
  });
  const Output sums(Array::empty(filters.shape(), shares.dtype()));
  CpuKernels().reduce(Reduce::sum, shares, sums);
  CpuKernels().copy(sums, filters);
}

bool is_depthwise(const ConvolutionParams& params) {
  return params.input.size() == 4 && params.groups > 1 && params.weight[0] == params.groups &&
         params.weight[1] == 1;
}

/// Runs depthwise() on `images`, for a result of `shape`.
std::optional<Array> apply_depthwise(const char* op, decltype(&depthwise<false>) kernel,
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

void offer_depthwise(OpKernels& kernels) {
  kernels.convolution.offer(
      [](const char* op, const ConvolutionParams& params, const Array& input, const Array& weight) {
        return apply_depthwise(op, depthwise<false>, params, input, weight, params.output);
      });
  kernels.convolution_backward_input.offer(
      [](const char* op, const ConvolutionParams& params, const Array& grad, const Array& weight) {
        return apply_depthwise(op, depthwise<true>, params, grad, weight, params.input);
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
