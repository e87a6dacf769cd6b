// Convolution and its two gradients through cuDNN, with the channels last, as tensor cores want
// them.
#include <array>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/cuda/nvidia/cudnn.h>

namespace lockstep::detail::cuda {
namespace {

/// cuDNN tells the layout from the strides, so those of dimensions of size 1 must be right too.
GraphOperand with_channels_innermost(const Array& pixels) {
  GraphOperand operand(channels_first(pixels));
  const Shape strides = contiguous_strides(pixels.shape());
  operand.strides = {strides[0], strides[3], strides[1], strides[2]};
  return operand;
}

/// `result` picks the shape of the array that the graph computes.
auto convolution_by(const std::shared_ptr<Cudnn>& cudnn, GraphKind kind,
                    Shape ConvolutionParams::* result) {
  return [=](const char* op, const ConvolutionParams& params, const Array& first,
             const Array& second) -> std::optional<Array> {
    if (first.dtype() == Dtype::float64) return std::nullopt;
    const Array a = channels_last(first);
    const Array b = channels_last(second);
    const Array c = empty_beside(first, with_channels_last(params.*result));
    const std::array operands{with_channels_innermost(a), with_channels_innermost(b),
                              with_channels_innermost(c)};
    if (!cudnn->run(op, kind, params.window, operands)) return std::nullopt;
    return channels_first(c);
  };
}

}  // namespace

void add_convolution(NvidiaKernels& kernels, const std::shared_ptr<Cudnn>& cudnn) {
  kernels.convolution = convolution_by(cudnn, GraphKind::convolution, &ConvolutionParams::output);
  kernels.convolution_backward_input =
      convolution_by(cudnn, GraphKind::convolution_backward_input, &ConvolutionParams::input);
  kernels.convolution_backward_weight =
      convolution_by(cudnn, GraphKind::convolution_backward_weight, &ConvolutionParams::weight);
}

}  // namespace lockstep::detail::cuda
