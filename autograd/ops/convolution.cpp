// Each of the three maps from two parts of a convolution to the third is a derivative of the
// others.
#include <algorithm>

#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/convolution_parts.h>
#include <lockstep/autograd/ops/images.h>

namespace lockstep {

using namespace detail;

namespace {

using convolution::Geometry;
using convolution::Part;
using enum convolution::Part;

/// Takes all three parts, with the wanted one undefined.
class Convolution final : public Builtin {
 public:
  Convolution(const char* op, Part wanted, const Geometry& geometry)
      : Builtin(op), wanted_(wanted), geometry_(geometry) {}

  Tensors forward(const Tensors& inputs) override {
    convolution::Parts parts;
    Tensors saved(part_count);
    for (std::size_t part = 0; part < part_count; ++part) {
      if (part == wanted_) continue;
      parts[part] = array_of(inputs[part]);
      const std::size_t other = input_part + weight_part + output_part - part - wanted_;
      if (needs_input_grad(other)) saved[part] = inputs[part];
    }
    save_for_backward(saved);
    return {Tensor(convolution::solve(op(), wanted_, geometry_, parts))};
  }

  Tensors backward(const Tensors& grads) override {
    Tensors results(part_count);
    for (const Part part : {weight_part, input_part, output_part}) {
      if (!needs_input_grad(part)) continue;
      Tensors others = saved_tensors();
      others[wanted_] = grads[0];
      others[part] = {};
      results[part] = hand_over(*this, part, apply<Convolution>(others, op(), part, geometry_)[0]);
    }
    return results;
  }

 private:
  Part wanted_;
  Geometry geometry_;
};

void require_fit(const char* op, const Tensor& input, const Tensor& weight, std::int64_t groups,
                 bool transposed) {
  require_images(op, input);
  require_defined(op, weight);
  const bool fits = weight.dim() == 4 && weight.numel() > 0 && groups > 0 &&
                    weight.size(0) % groups == 0 &&
                    input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups);
  if (!fits) {
    fail("{}: an input of shape {} does not fit a weight of shape {} in {} groups", op,
         input.shape(), weight.shape(), groups);
  }
}

Tensor finish(const char* op, const Tensor& result, const Tensor& bias, Dtype dtype) {
  require_shape(op, "bias", bias, {result.size(1)});
  return (bias.defined() ? result + per_channel(bias, result) : result).to(dtype);
}

Tensor convolve(const char* op, const Tensor& given_input, const Tensor& given_weight,
                const Tensor& given_bias, const Conv2dOptions& options) {
  const Tensor input = autocast_down(given_input);
  const Tensor weight = autocast_down(given_weight);
  const Tensor bias = autocast_down(given_bias);
  require_fit(op, input, weight, options.groups, false);
  require_same_float(op, input, {weight, bias});
  const Window window = make_window(op, {weight.size(2), weight.size(3)}, options.stride,
                                    options.padding, options.dilation);
  const Shape output = slid_shape(op, input.shape(), window).with(1, weight.size(0));
  const Geometry geometry{window, options.groups, {input.shape(), weight.shape(), output}};
  const Tensors parts{widened(input), widened(weight), Tensor()};
  return finish(op, apply<Convolution>(parts, op, output_part, geometry)[0], bias, input.dtype());
}

}  // namespace

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              Conv2dOptions options) {
  return convolve("conv2d", input, weight, bias, options);
}

Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              Conv1dOptions options) {
  require_defined("conv1d", input);
  require_defined("conv1d", weight);
  if (input.dim() != 3 || weight.dim() != 3) {
    fail("conv1d: the input and the weight have shapes {} and {}, but need three dimensions",
         input.shape(), weight.shape());
  }
  const Conv2dOptions one_row{
      {1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups};
  return convolve("conv1d", input.unsqueeze(2), weight.unsqueeze(2), bias, one_row).squeeze(2);
}

Tensor conv_transpose2d(const Tensor& given_input, const Tensor& given_weight,
                        const Tensor& given_bias, ConvTranspose2dOptions options) {
  const Tensor input = autocast_down(given_input);
  const Tensor weight = autocast_down(given_weight);
  const Tensor bias = autocast_down(given_bias);
  constexpr const char* op = "conv_transpose2d";
  require_fit(op, input, weight, options.groups, true);
  require_same_float(op, input, {weight, bias});
  const Window window = make_window(op, {weight.size(2), weight.size(3)}, options.stride,
                                    options.padding, options.dilation);
  Shape result = input.shape().with(1, weight.size(1) * options.groups);
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const std::int64_t extra =
        axis == 0 ? options.output_padding.height : options.output_padding.width;
    if (extra < 0 || extra >= std::max(window.stride[axis], window.dilation[axis])) {
      fail("{}: output_padding {} must be at least 0, and below the stride {} or the dilation {}",
           op, extra, window.stride[axis], window.dilation[axis]);
    }
    std::int64_t& size = result[2 + axis];
    size = (size - 1) * window.stride[axis] - 2 * window.padding[axis] +
           (window.size[axis] - 1) * window.dilation[axis] + extra + 1;
    if (size < 1) {
      fail("{}: padding {} leaves nothing of shape {}", op, window.padding[axis], input.shape());
    }
  }
  const Geometry geometry{window, options.groups, {result, weight.shape(), input.shape()}};
  const Tensors parts{Tensor(), widened(weight), widened(input)};
  return finish(op, apply<Convolution>(parts, op, input_part, geometry)[0], bias, input.dtype());
}

}  // namespace lockstep
