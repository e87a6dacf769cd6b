// Convolution and transposed convolution, in one to three dimensions.
#include <algorithm>

#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/windows.h>

namespace lockstep {

using namespace detail;

namespace {

/// A convolution relates three tensors, and any two give the third or its gradient.
enum Role : std::size_t { input_role, weight_role, output_role, role_count };

constexpr std::size_t bias_input = role_count;

/// Takes all three tensors, with the wanted one undefined, and then perhaps a bias. Each of the
/// three maps is bilinear, and its derivatives are the other two, so this one node gives
/// derivatives of any order.
class Convolution final : public Builtin {
 public:
  Convolution(const char* op, Role wanted, const ConvolutionParams& params)
      : Builtin(op), wanted_(wanted), params_(params) {}

  Tensors forward(const Tensors& inputs) override {
    Tensors saved(role_count);
    for (std::size_t role = 0; role < role_count; ++role) {
      const std::size_t other = input_role + weight_role + output_role - role - wanted_;
      if (role != wanted_ && needs_input_grad(other)) saved[role] = inputs[role];
    }
    save_for_backward(saved);
    const auto run = [&](auto kernel, Role first, Role second) -> Tensors {
      const Array result = dispatch(op(), kernel, params_, inputs[first], inputs[second]);
      if (inputs[bias_input].defined())
        map_into(op(), result, functor::Add{}, result, inputs[bias_input]);
      return {Tensor(result)};
    };
    if (wanted_ == output_role) return run(&OpKernels::convolution, input_role, weight_role);
    return wanted_ == input_role
               ? run(&OpKernels::convolution_backward_input, output_role, weight_role)
               : run(&OpKernels::convolution_backward_weight, output_role, input_role);
  }

  Tensors backward(const Tensors& grads) override {
    Tensors results(role_count + 1);
    if (needs_input_grad(bias_input)) {
      const Spec& bias = input_spec(bias_input);
      results[bias_input] = sum_to(grads[0], bias.shape).to(bias.dtype);
    }
    for (const Role role : {weight_role, input_role, output_role}) {
      if (!needs_input_grad(role)) continue;
      Tensors others = saved_tensors();
      others[wanted_] = grads[0];
      others[role] = {};
      others.emplace_back();
      results[role] = hand_over(*this, role, apply<Convolution>(others, op(), role, params_)[0]);
    }
    return results;
  }

 private:
  Role wanted_;
  ConvolutionParams params_;
};

void require_fit(const char* op, const Tensor& input, const Tensor& weight, std::int64_t groups,
                 bool transposed, int dims = 2) {
  require_spatial(op, input, dims);
  require_defined(op, weight);
  const bool fits = weight.dim() == dims + 2 && weight.numel() > 0 && groups > 0 &&
                    weight.size(0) % groups == 0 &&
                    input.size(1) == (transposed ? weight.size(0) : weight.size(1) * groups);
  if (!fits) {
    fail("{}: an input of shape {} does not fit a weight of shape {} in {} groups", op,
         input.shape(), weight.shape(), groups);
  }
}

/// Computes the `wanted` one of `operands`, adds the bias, and rounds to the weight's dtype.
Tensor convolve_with_bias(const char* op, Role wanted, const ConvolutionParams& params,
                          Tensors operands, const Tensor& bias) {
  const Dtype dtype = operands[weight_role].dtype();
  for (Tensor& operand : operands) operand = kernel_operand(OpFamily::convolution, operand);
  // The kernels of both passes want the channels last, so those are moved once.
  Tensor& given = operands[wanted == output_role ? input_role : output_role];
  if (given.size(1) > 1 && array_of(given).stride(1) != 1)
    given = given.movedim(1, -1).contiguous().movedim(-1, 1);
  const Shape& shape = wanted == output_role ? params.output : params.input;
  require_shape(op, "bias", bias, {shape[1]});
  operands.push_back(bias.defined() ? per_channel(bias, operands[weight_role]) : bias);
  return apply<Convolution>(operands, op, wanted, params)[0].to(dtype);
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
  const Shape output = windowed_shape(op, input.shape(), window).with(1, weight.size(0));
  const ConvolutionParams params{window, options.groups, input.shape(), weight.shape(), output};
  return convolve_with_bias(op, output_role, params, {input, weight, Tensor()}, bias);
}

/// The length that a transposed convolution gives to one of `length`, along `axis` of the window.
std::int64_t transposed_length(const char* op, const Shape& input, std::int64_t length,
                               const Window& window, std::size_t axis, std::int64_t extra) {
  if (extra < 0 || extra >= std::max(window.stride[axis], window.dilation[axis])) {
    fail("{}: output_padding {} must be at least 0, and below the stride {} or the dilation {}", op,
         extra, window.stride[axis], window.dilation[axis]);
  }
  const std::int64_t result = (length - 1) * window.stride[axis] - 2 * window.padding[axis] +
                              (window.size[axis] - 1) * window.dilation[axis] + extra + 1;
  if (result < 1)
    fail("{}: padding {} leaves nothing of shape {}", op, window.padding[axis], input);
  return result;
}

Tensor convolve_transposed(const char* op, const Tensor& given_input, const Tensor& given_weight,
                           const Tensor& given_bias, const ConvTranspose2dOptions& options) {
  const Tensor input = autocast_down(given_input);
  const Tensor weight = autocast_down(given_weight);
  const Tensor bias = autocast_down(given_bias);
  require_fit(op, input, weight, options.groups, true);
  require_same_float(op, input, {weight, bias});
  const Window window = make_window(op, {weight.size(2), weight.size(3)}, options.stride,
                                    options.padding, options.dilation);
  const Shape shape = input.shape();
  const Shape result{
      shape[0], weight.size(1) * options.groups,
      transposed_length(op, shape, shape[2], window, 0, options.output_padding.height),
      transposed_length(op, shape, shape[3], window, 1, options.output_padding.width)};
  const ConvolutionParams params{window, options.groups, result, weight.shape(), shape};
  return convolve_with_bias(op, input_role, params, {Tensor(), weight, input}, bias);
}

Shape sizes_of(std::int64_t size) { return {size}; }
Shape sizes_of(args::Size2d size) { return {size.height, size.width}; }
Shape sizes_of(args::Size3d size) { return {size.depth, size.height, size.width}; }

/// An input with the padding that kernels cannot add, and the zeros that are left for them.
struct Padded {
  Tensor input;
  Shape zeros;
};

template <class Options>
Padded pad_for(const char* op, const Tensor& input, const Tensor& weight, const Options& options) {
  Padded padded{input, sizes_of(options.padding)};
  const auto dims = static_cast<int>(padded.zeros.size());
  require_fit(op, input, weight, options.groups, false, dims);
  std::vector<std::int64_t> widths;
  for (int axis = dims; axis-- > 0;) {
    std::int64_t& before = padded.zeros[axis];
    std::int64_t after = before;
    if (options.same_padding) {
      if (before != 0 || sizes_of(options.stride)[axis] != 1) {
        fail("{}: same_padding needs a stride of 1 and no padding, not {} and {}", op,
             sizes_of(options.stride), sizes_of(options.padding));
      }
      const std::int64_t total = (weight.size(2 + axis) - 1) * sizes_of(options.dilation)[axis];
      before = total / 2;
      after = total - before;
    }
    const bool is_for_kernel = options.padding_mode == PaddingMode::zeros || before < 0;
    widths.push_back(is_for_kernel ? 0 : before);
    widths.push_back(is_for_kernel ? after - before : after);
    if (!is_for_kernel) before = 0;
  }
  if (std::ranges::max(widths) > 0) padded.input = pad(input, widths, options.padding_mode);
  return padded;
}

/// The window along the depth of volumes, as its axis 0.
template <class Options>
Window depth_window(const char* op, const Tensor& weight, const Options& options,
                    std::int64_t padding) {
  return make_window(op, weight.size(2), options.stride.depth, padding, options.dilation.depth);
}

/// The parameters of a convolution of whole volumes, all but the shapes of its input and output.
template <class Options>
ConvolutionParams volume_params(const char* op, const Tensor& weight, const Options& options,
                                const Shape& zeros) {
  return {.window = make_window(op, {weight.size(3), weight.size(4)}, plane_of(options.stride),
                                {zeros[1], zeros[2]}, plane_of(options.dilation)),
          .groups = options.groups,
          .weight = weight.shape(),
          .depth = depth_window(op, weight, options, zeros[0])};
}

/// Undefined if the device's kernels do not take these volumes whole.
Tensor convolve_volumes(const char* op, Role wanted, const ConvolutionParams& params,
                        const Tensor& given, const Tensor& weight, const Tensor& bias) {
  if (!backend_of(given.device()).op_kernels().convolves_volumes || given.numel() == 0 ||
      !params.has_modest_padding()) {
    return {};
  }
  Tensors operands(role_count);
  const Role given_role = wanted == output_role ? input_role : output_role;
  operands[given_role] = autocast_down(given);
  operands[weight_role] = autocast_down(weight);
  const Tensor rounded_bias = autocast_down(bias);
  require_same_float(op, operands[given_role], {operands[weight_role], rounded_bias});
  return convolve_with_bias(op, wanted, params, operands, rounded_bias);
}

}  // namespace

Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              Conv1dOptions options) {
  const Padded padded = pad_for("conv1d", input, weight, options);
  const Conv2dOptions one_row{
      {1, options.stride}, {0, padded.zeros[0]}, {1, options.dilation}, options.groups};
  return convolve("conv1d", padded.input.unsqueeze(2), weight.unsqueeze(2), bias, one_row)
      .squeeze(2);
}

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
              Conv2dOptions options) {
  const Padded padded = pad_for("conv2d", input, weight, options);
  options.padding = {padded.zeros[0], padded.zeros[1]};
  return convolve("conv2d", padded.input, weight, bias, options);
}

Tensor conv3d(const args::Operand& input, const Tensor& weight, const Tensor& bias,
              Conv3dOptions options) {
  constexpr const char* op = "conv3d";
  const Padded padded = pad_for(op, input, weight, options);
  ConvolutionParams params = volume_params(op, weight, options, padded.zeros);
  const Window& window = params.depth;
  const std::int64_t depth = window_count(op, input.shape(), padded.input.size(2), window, 0);
  params.input = padded.input.shape();
  params.output = {input.size(0), weight.size(0), depth,
                   window_count(op, input.shape(), params.input[3], params.window, 0),
                   window_count(op, input.shape(), params.input[4], params.window, 1)};
  if (Tensor whole = convolve_volumes(op, output_role, params, padded.input, weight, bias);
      whole.defined())
    return whole;

  // The planes under each position of the window are stacked as channels, which is im2col along the
  // depth alone. One convolution of images then does the rest.
  Tensor voxels = autocast_down(padded.input).movedim(1, -1);
  if (padded.zeros[0] > 0) {
    const Tensor border = zeros(voxels.shape().with(1, padded.zeros[0]), options_like(voxels));
    voxels = cat({border, voxels, border}, 1);
  }
  voxels = voxels.unflatten(-1, {options.groups, weight.size(1)});
  Tensors taps;
  for (std::int64_t tap = 0; tap < weight.size(2); ++tap) {
    const std::int64_t first = tap * window.dilation[0];
    taps.push_back(
        voxels.slice(1, first, first + (depth - 1) * window.stride[0] + 1, window.stride[0]));
  }
  const Tensor images = channels_first(cat(taps, -1).flatten(-2).flatten(0, 1));
  const Conv2dOptions in_plane{plane_of(options.stride),
                               {padded.zeros[1], padded.zeros[2]},
                               plane_of(options.dilation),
                               options.groups};
  return volumes_of(convolve(op, images, weight.transpose(1, 2).flatten(1, 2), bias, in_plane),
                    input.size(0), depth);
}

Tensor conv_transpose1d(const args::Operand& input, const Tensor& weight, const Tensor& bias,
                        ConvTranspose1dOptions options) {
  constexpr const char* op = "conv_transpose1d";
  require_fit(op, input, weight, options.groups, true, 1);
  const ConvTranspose2dOptions one_row{{1, options.stride},
                                       {0, options.padding},
                                       {0, options.output_padding},
                                       {1, options.dilation},
                                       options.groups};
  return convolve_transposed(op, input.unsqueeze(2), weight.unsqueeze(2), bias, one_row).squeeze(2);
}

Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                        ConvTranspose2dOptions options) {
  return convolve_transposed("conv_transpose2d", input, weight, bias, options);
}

Tensor conv_transpose3d(const args::Operand& input, const Tensor& weight, const Tensor& given_bias,
                        ConvTranspose3dOptions options) {
  constexpr const char* op = "conv_transpose3d";
  require_fit(op, input, weight, options.groups, true, 3);
  ConvolutionParams params = volume_params(op, weight, options, sizes_of(options.padding));
  const Window& window = params.depth;
  const std::int64_t depth =
      transposed_length(op, input.shape(), input.size(2), window, 0, options.output_padding.depth);
  params.output = input.shape();
  params.input = {input.size(0), weight.size(1) * options.groups, depth,
                  transposed_length(op, input.shape(), input.size(3), params.window, 0,
                                    options.output_padding.height),
                  transposed_length(op, input.shape(), input.size(4), params.window, 1,
                                    options.output_padding.width)};
  if (Tensor whole = convolve_volumes(op, input_role, params, input, weight, given_bias);
      whole.defined())
    return whole;

  // The transpose of what conv3d() does: each plane gives one plane for each tap along the depth,
  // and those are summed into their places.
  const ConvTranspose2dOptions in_plane{plane_of(options.stride), plane_of(options.padding),
                                        plane_of(options.output_padding),
                                        plane_of(options.dilation), options.groups};
  const Tensor images =
      convolve_transposed(op, planes_of(input), weight.transpose(1, 2).flatten(1, 2), {}, in_plane);
  const std::int64_t taps = weight.size(2);
  // [n, depth taps, height, width, channels]
  const Tensor planes = channels_last(images)
                            .unflatten(-1, {options.groups, taps, weight.size(1)})
                            .movedim(4, 1)
                            .flatten(-2)
                            .unflatten(0, {input.size(0), input.size(2)})
                            .flatten(1, 2);
  const Tensor places = arange(input.size(2), input.device()).unsqueeze(1) * window.stride[0] +
                        arange(taps, input.device()) * window.dilation[0];
  const Tensor index = along(places.flatten(), 1, 5).expand_as(planes);
  Tensor result = scatter_add_along(op, planes, 1, index, depth + 2 * window.padding[0]);
  if (window.padding[0] > 0) result = result.narrow(1, window.padding[0], depth);
  const Tensor bias = autocast_down(given_bias);
  require_same_float(op, result, {bias});
  require_shape(op, "bias", bias, {result.size(-1)});
  return (bias.defined() ? result + bias : result).movedim(-1, 1);
}

}  // namespace lockstep
