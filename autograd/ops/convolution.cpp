// Convolution and pooling.
//
// Images have PyTorch's shape, [n, channels, height, width], but kernels want the channels last in
// memory. Results are views of that layout and element-wise ops keep it, so it is copied only once.
#include <algorithm>

#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

void require_images(std::string_view op, const Tensor& images) {
  require_same_float(op, images);
  if (images.dim() != 4 || images.shape().erased(0).numel() == 0) {
    fail("{}: the input has shape {}, not [n, channels, height, width]", op, images.shape());
  }
}

Window make_window(std::string_view op, args::Size2d size, args::Size2d stride,
                   args::Size2d padding, args::Size2d dilation) {
  constexpr std::int64_t most = 1 << 30;  // Keeps every product of two of these from overflowing.
  const auto pair = [&](std::string_view what, args::Size2d given, std::int64_t least) {
    if (std::min(given.height, given.width) < least || std::max(given.height, given.width) > most) {
      fail("{}: the {} must be from {} to {}, not ({}, {})", op, what, least, most, given.height,
           given.width);
    }
    return Window::Pair{given.height, given.width};
  };
  return {pair("window", size, 1), pair("stride", stride, 1), pair("padding", padding, 0),
          pair("dilation", dilation, 1)};
}

/// The shape of `images` with one pixel for each position of the window.
Shape windowed_shape(std::string_view op, const Shape& images, const Window& window) {
  Shape shape = images;
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const std::int64_t reach = (window.size[axis] - 1) * window.dilation[axis] + 1;
    const std::int64_t room = images[2 + axis] + 2 * window.padding[axis] - reach;
    if (room < 0) {
      fail("{}: a window that spans {} does not fit in shape {} with padding {}", op, reach, images,
           window.padding[axis]);
    }
    shape[2 + axis] = room / window.stride[axis] + 1;
  }
  return shape;
}

/// A convolution relates three tensors, and any two give the third or its gradient.
enum Role : std::size_t { input_role, weight_role, output_role, role_count };

/// Takes all three tensors, with the wanted one undefined. Each of the three maps is bilinear, and
/// its derivatives are the other two, so this one node gives derivatives of any order.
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
      return {Tensor(dispatch(op(), kernel, params_, inputs[first], inputs[second]))};
    };
    if (wanted_ == output_role) return run(&OpKernels::convolution, input_role, weight_role);
    return wanted_ == input_role
               ? run(&OpKernels::convolution_backward_input, output_role, weight_role)
               : run(&OpKernels::convolution_backward_weight, output_role, input_role);
  }

  Tensors backward(const Tensors& grads) override {
    Tensors results(role_count);
    for (const Role role : {weight_role, input_role, output_role}) {
      if (!needs_input_grad(role)) continue;
      Tensors others = saved_tensors();
      others[wanted_] = grads[0];
      others[role] = {};
      results[role] = hand_over(*this, role, apply<Convolution>(others, op(), role, params_)[0]);
    }
    return results;
  }

 private:
  Role wanted_;
  ConvolutionParams params_;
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

/// Computes the `wanted` one of `operands`, adds the bias, and rounds to the weight's dtype.
Tensor convolve_with_bias(const char* op, Role wanted, const ConvolutionParams& params,
                          Tensors operands, const Tensor& bias) {
  const Dtype dtype = operands[weight_role].dtype();
  for (Tensor& operand : operands) operand = kernel_operand(OpFamily::convolution, operand);
  const Tensor result = apply<Convolution>(operands, op, wanted, params)[0];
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
  const Shape output = windowed_shape(op, input.shape(), window).with(1, weight.size(0));
  const ConvolutionParams params{window, options.groups, input.shape(), weight.shape(), output};
  return convolve_with_bias(op, output_role, params, {input, weight, Tensor()}, bias);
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
  const ConvolutionParams params{window, options.groups, result, weight.shape(), input.shape()};
  return convolve_with_bias(op, input_role, params, {Tensor(), weight, input}, bias);
}

namespace {

// In the two pooling nodes, images are [n, height, width, channels].

class MaxPool final : public Builtin {
 public:
  MaxPool(const char* op, const Pooling& pooling, const Shape& result)
      : Builtin(op), pooling_(pooling), result_(result) {}

  Tensors forward(const Tensors& inputs) override {
    const Forward result = dispatch(op(), &OpKernels::max_pool, pooling_, inputs[0], result_);
    save_for_backward({Tensor(result.saved)});
    return {Tensor(result.output)};
  }

  Tensors backward(const Tensors& grads) override {
    const Shape& input = input_spec(0).shape;
    const Tensor indices = saved_tensors()[0];
    if (!is_grad_enabled()) {
      return {Tensor(
          dispatch(op(), &OpKernels::max_pool_backward, pooling_, grads[0], indices, input))};
    }
    const Tensor index = indices.to(Dtype::int64).flatten(1, 2);
    return {scatter_add_along(op(), grads[0].flatten(1, 2), 1, index, input[1] * input[2])
                .reshape(input)};
  }

 private:
  Pooling pooling_;
  Shape result_;
};

/// Averaging and its transpose are each the other's derivative.
Tensor average(const char* op, const Pooling& pooling, const Tensor& images, const Shape& result,
               bool transposed = false) {
  return linear_map(
      op, images,
      [=](const Array& x) {
        Array y = empty_beside(x, result);
        launch(op, transposed ? &Kernels::average_pool_backward : &Kernels::average_pool, pooling,
               x.contiguous(), Output(y));
        return y;
      },
      [=](const Tensor& grad, const Spec& input) {
        return average(op, pooling, grad, input.shape, !transposed);
      });
}

enum class Kind { max, average };

/// An upper bound on the windows that cover one pixel. Its gradient has a term from each.
std::int64_t most_windows_over_a_pixel(const Pooling& pooling, const Shape& input,
                                       args::Size2d size) {
  const auto along = [&](std::size_t axis, std::int64_t places) {
    const Window& window = pooling.window;
    return std::min(places, pooling.adaptive
                                ? places / std::max<std::int64_t>(input[2 + axis], 1) + 2
                                : divide_up(window.size[axis], window.stride[axis]));
  };
  return along(0, size.height) * along(1, size.width);
}

Tensor pool(const char* op, Kind kind, const Pooling& pooling, const Tensor& input,
            args::Size2d size) {
  const bool has_long_sums =
      most_windows_over_a_pixel(pooling, input.shape(), size) > longest_float32_sum;
  const Tensor images = channels_last(has_long_sums ? input.to(Dtype::float64)
                                                    : kernel_operand(OpFamily::pooling, input));
  const Shape result{input.size(0), size.height, size.width, input.size(1)};
  const Tensor pooled = kind == Kind::max ? apply<MaxPool>({images}, op, pooling, result)[0]
                                          : average(op, pooling, images, result);
  return channels_first(pooled).to(input.dtype());
}

Tensor pool_by_window(const char* op, Kind kind, const Tensor& input, args::Size2d size,
                      const Pool2dOptions& options) {
  require_images(op, input);
  const Window window = make_window(op, size, options.stride.value_or(size), options.padding, 1);
  if (2 * window.padding[0] > size.height || 2 * window.padding[1] > size.width) {
    fail("{}: padding ({}, {}) is more than half of the window ({}, {})", op, window.padding[0],
         window.padding[1], size.height, size.width);
  }
  const Shape result = windowed_shape(op, input.shape(), window);
  return pool(op, kind, {window, false, options.count_include_pad}, input, {result[2], result[3]});
}

Tensor pool_to_size(const char* op, Kind kind, const Tensor& input, args::Size2d size) {
  require_images(op, input);
  if (size.height < 1 || size.width < 1) {
    fail("{}: the output size must be positive, not ({}, {})", op, size.height, size.width);
  }
  return pool(op, kind, {.adaptive = true}, input, size);
}

}  // namespace

Tensor max_pool2d(const Tensor& input, args::Size2d window, Pool2dOptions options) {
  return pool_by_window("max_pool2d", Kind::max, input, window, options);
}

Tensor avg_pool2d(const Tensor& input, args::Size2d window, Pool2dOptions options) {
  return pool_by_window("avg_pool2d", Kind::average, input, window, options);
}

Tensor adaptive_max_pool2d(const Tensor& input, args::Size2d output_size) {
  return pool_to_size("adaptive_max_pool2d", Kind::max, input, output_size);
}

Tensor adaptive_avg_pool2d(const Tensor& input, args::Size2d output_size) {
  return pool_to_size("adaptive_avg_pool2d", Kind::average, input, output_size);
}

}  // namespace lockstep
