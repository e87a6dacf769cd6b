// The CPU's op kernels for dense convolution. They present images as volumes, take groups one at a
// time, and choose between Winograd's algorithm and the direct one.
#include <algorithm>
#include <bit>
#include <numeric>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cpu/convolution.h>
#include <lockstep/array/cpu/kernels.h>
#include <lockstep/array/cpu/parallel.h>

namespace lockstep::detail::cpu {
namespace {

void sum_pairwise(std::int64_t begin, std::int64_t end, const SumOfParts& sum_of,
                  const Output& sum) {
  constexpr std::int64_t most_parts = 128;
  if (end - begin <= most_parts) return sum_of(begin, end, sum);
  const std::int64_t middle = std::midpoint(begin, end);
  const Output rest(Array::empty(sum.shape(), sum.dtype()));
  sum_pairwise(begin, middle, sum_of, sum);
  sum_pairwise(middle, end, sum_of, rest);
  CpuKernels().map(functor::Add{}, sum.dtype(), sum, rest, {}, sum);
}

VolumeWindow volume_window(const ConvolutionParams& params) {
  const auto axis_of = [](const Window& window, std::size_t axis) {
    return WindowAxis{window.size[axis], window.stride[axis], window.padding[axis],
                      window.dilation[axis]};
  };
  return {axis_of(params.depth, 0), axis_of(params.window, 0), axis_of(params.window, 1)};
}

/// From [n, channels, height, width], with or without a depth before the height.
Array as_volumes(const Array& array) {
  return (array.dim() == 4 ? array.unsqueeze(2) : array).permute({0, 2, 3, 4, 1});
}
Array as_volume_weight(const Array& weight) {
  return weight.dim() == 4 ? weight.unsqueeze(2) : weight;
}

/// New memory of that shape, with the channels last.
Array empty_channels_last(const Array& beside, const Shape& shape) {
  const Array stored = empty_beside(beside, shape.erased(1).inserted(shape.size() - 1, shape[1]));
  return stored.permute(shape.size() == 4 ? Shape{0, 3, 1, 2} : Shape{0, 4, 1, 2, 3});
}

Array with_contiguous_channels(const Array& volumes) {
  return volumes.stride(4) == 1 || volumes.size(4) == 1 ? volumes : volumes.contiguous();
}

/// The composite makes one GEMM of a window of one pixel, and keeps a very long sum accurate.
bool suits_own_kernels(const ConvolutionParams& params) {
  if (params.input.size() == 5) return true;
  const Window::Pair ones{1, 1};
  const bool is_pointwise = params.window.size == ones && params.window.stride == ones;
  return !is_pointwise && params.input.numel() > 0 && params.has_modest_padding() &&
         params.window.size[0] * params.window.size[1] <= longest_float32_sum;
}

/// Launches one of the three computations for each group. `a` is volumes, and one of `b` and
/// `result` is the weight.
template <auto by_winograd, auto directly>
void launch_groups(const char* op, const ConvolutionParams& params, const Array& a, const Array& b,
                   const Array& result, bool result_is_weight) {
  const VolumeWindow window = volume_window(params);
  const Shape output = params.output.size() == 4 ? params.output.inserted(2, 1) : params.output;
  const bool is_winograd =
      winograd::suits(window, a.dtype(), params.weight.with(0, params.weight[0] / params.groups),
                      output.erased(1).inserted(4, output[1]));
  const auto kernel = [=](const Array& first, const Array& second, const Output& wanted) {
    if (!is_winograd || !by_winograd(window, first, second, wanted))
      directly(window, first, second, wanted);
  };
  for (std::int64_t group = 0; group < params.groups; ++group) {
    const auto share = [&](const Array& array, bool is_weight) {
      const int dim = is_weight ? 0 : 4;
      const std::int64_t size = array.size(dim) / params.groups;
      return array.slice(dim, group * size, (group + 1) * size);
    };
    launch(op, kernel, share(a, false), share(b, !result_is_weight),
           Output(share(result, result_is_weight)));
  }
}

template <auto by_winograd, auto directly>
std::optional<Array> apply_weight(const char* op, const ConvolutionParams& params,
                                  const Array& given, const Array& weight, const Shape& wanted) {
  if (!suits_own_kernels(params)) return std::nullopt;
  Array result = empty_channels_last(given, wanted);
  launch_groups<by_winograd, directly>(op, params, with_contiguous_channels(as_volumes(given)),
                                       as_volume_weight(weight).contiguous(), as_volumes(result),
                                       false);
  return result;
}

}  // namespace

void sum_parts(std::int64_t count, const SumOfParts& sum_of, const Output& contiguous_sum) {
  constexpr std::int64_t most_ranges = 16;
  constexpr std::int64_t most_elements = std::int64_t{1} << 19;
  const std::int64_t size = contiguous_sum.numel();
  const std::int64_t allowed = std::min({most_ranges, most_elements / size, count / 4});
  const auto ranges = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(allowed));
  if (ranges <= 1) return sum_pairwise(0, count, sum_of, contiguous_sum);

  const Array sums =
      Array::empty(contiguous_sum.shape().inserted(0, ranges), contiguous_sum.dtype());
  parallel_for(ranges, 1, [&](std::int64_t range, std::int64_t next) {
    sum_pairwise(count * range / ranges, count * next / ranges, sum_of,
                 Output(sums.select(0, range)));
  });
  CpuKernels().reduce(Reduce::sum, sums.reshape({1, ranges, size}), contiguous_sum);
}

void offer_convolution(OpKernels& kernels) {
  kernels.convolves_volumes = true;
  kernels.convolution.offer(
      [](const char* op, const ConvolutionParams& params, const Array& input, const Array& weight) {
        return apply_weight<winograd::forward, direct::forward>(op, params, input, weight,
                                                                params.output);
      });
  kernels.convolution_backward_input.offer(
      [](const char* op, const ConvolutionParams& params, const Array& grad, const Array& weight) {
        return apply_weight<winograd::backward_input, direct::backward_input>(op, params, grad,
                                                                              weight, params.input);
      });
  kernels.convolution_backward_weight.offer([](const char* op, const ConvolutionParams& params,
                                               const Array& grad,
                                               const Array& input) -> std::optional<Array> {
    if (!suits_own_kernels(params)) return std::nullopt;
    Array result = empty_beside(grad, params.weight);
    launch_groups<winograd::backward_weight, direct::backward_weight>(
        op, params, as_volumes(grad).contiguous(), with_contiguous_channels(as_volumes(input)),
        as_volume_weight(result), true);
    return result;
  });
}

}  // namespace lockstep::detail::cpu
