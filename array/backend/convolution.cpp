// Convolution as im2col and GEMM.
//
// im2col copies the pixels under each position of the window into one row of a matrix of patches.
// The output is then patches times filters, and the weight's gradient is the output's gradient
// times patches. For the input's gradient a product gives the patches' gradient, which col2im sums
// back into pixels. Each group is a convolution of its own, over a slice of the channels.
#include <algorithm>
#include <array>
#include <optional>

#include <lockstep/array/backend/backend.h>
#include <lockstep/array/backend/compute.h>
#include <lockstep/array/backend/op_kernels.h>

namespace lockstep::detail {
namespace {

/// A convolution relates three arrays, and any two give the third or its gradient.
enum Role : std::size_t { input_role, weight_role, output_role };

/// Whether each pixel is its own patch.
bool is_pointwise(const Window& window) {
  return window.size == Window::Pair{1, 1} && window.stride == window.size &&
         window.dilation == window.size && window.padding == Window::Pair{};
}

/// Fills in the `wanted` array from the other two, for one group. All have their channels last.
void convolve_group(const char* op, Role wanted, const Window& window, const Array& input,
                    const Array& weight, const Array& output) {
  const Array filters = weight.reshape({weight.size(0), -1});
  if (is_pointwise(window)) {
    const Array rows = input.reshape({-1, input.size(3)});
    const Array results = output.reshape({-1, output.size(3)});
    if (wanted == input_role) return gemm_into(op, rows, results, filters);
    if (wanted == output_role) return gemm_into(op, results, rows, filters.transpose(0, 1));
    return gemm_into(op, filters, results.transpose(0, 1), rows);
  }
  const std::int64_t pixels = output.size(1) * output.size(2);
  const std::int64_t workspace = backend_of(input.device()).op_kernels().workspace_elements;
  const std::int64_t chunk = std::max<std::int64_t>(workspace / (pixels * filters.size(1)), 1);
  std::optional<RunningSum> filter_sums;
  if (wanted == weight_role) filter_sums.emplace(op, filters);

  for (std::int64_t first = 0; first < input.size(0); first += chunk) {
    const Array images = input.slice(0, first, first + chunk);
    const Array results = output.slice(0, first, first + chunk).reshape({-1, output.size(3)});
    const Array patches = Array::empty({images.size(0), output.size(1), output.size(2),
                                        window.size[0], window.size[1], input.size(3)},
                                       input.dtype(), input.device());
    const Array rows = patches.reshape({results.size(0), filters.size(1)});
    if (wanted == input_role) {
      gemm_into(op, rows, results, filters);
      launch(op, &Kernels::col2im, window, patches, Output(images));
      continue;
    }
    launch(op, &Kernels::im2col, window, images, Output(patches));
    if (filter_sums) {
      gemm_into(op, filters, results.transpose(0, 1), rows, Write::accumulate);
      filter_sums->count_addition();
    } else {
      gemm_into(op, results, rows, filters.transpose(0, 1));
    }
  }
  if (filter_sums) filter_sums->finish();
}

/// The `wanted` one of `arrays` is undefined. The sums are computed in `dtype`.
Array convolve(const char* op, Role wanted, const ConvolutionParams& params,
               std::array<Array, 3> arrays, Dtype dtype) {
  const Array known = arrays[(wanted + 1) % arrays.size()];
  const Shape shape = std::array{params.input, params.weight, params.output}[wanted];
  const bool keeps_operands = dtype == compute_dtype(known.dtype()) &&
                              backend_of(known.device()).op_kernels().has_widening_gemm;
  const Dtype operands = keeps_operands ? known.dtype() : dtype;
  // A result that one GEMM sums whole is rounded as it is written.
  const Dtype result = wanted == output_role || is_pointwise(params.window) ? operands : dtype;
  for (Array& array : arrays) {
    array = array.defined() ? channels_last(array.to(operands))
                            : Array::empty(with_channels_last(shape), result, known.device());
  }
  for (std::int64_t group = 0; group < params.groups; ++group) {
    const auto share = [&](Role role, int dim) {
      const std::int64_t size = arrays[role].size(dim) / params.groups;
      return arrays[role].slice(dim, group * size, (group + 1) * size);
    };
    convolve_group(op, wanted, params.window, share(input_role, 3), share(weight_role, 0),
                   share(output_role, 3));
  }
  return channels_first(arrays[wanted]).to(known.dtype());
}

}  // namespace

Dtype ConvolutionParams::tap_sum_dtype(Dtype operands) const {
  const bool is_long = window.size[0] * window.size[1] > longest_float32_sum;
  return is_long ? Dtype::float64 : compute_dtype(operands);
}

bool ConvolutionParams::has_modest_padding() const {
  const auto is_modest = [&](std::int64_t padding, std::size_t from_end) {
    return padding <= std::max<std::int64_t>(input[input.size() - from_end], 16);
  };
  return is_modest(depth.padding[0], 3) && is_modest(window.padding[0], 2) &&
         is_modest(window.padding[1], 1);
}

Array composite::convolution(const char* op, const ConvolutionParams& params, const Array& input,
                             const Array& weight) {
  return convolve(op, output_role, params, {input, weight, {}}, compute_dtype(input.dtype()));
}

Array composite::convolution_backward_input(const char* op, const ConvolutionParams& params,
                                            const Array& grad, const Array& weight) {
  return convolve(op, input_role, params, {Array(), weight, grad},
                  params.tap_sum_dtype(grad.dtype()));
}

Array composite::convolution_backward_weight(const char* op, const ConvolutionParams& params,
                                             const Array& grad, const Array& input) {
  return convolve(op, weight_role, params, {input, {}, grad}, compute_dtype(grad.dtype()));
}

}  // namespace lockstep::detail
