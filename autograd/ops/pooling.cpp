// Maximum and average pooling, in one to three dimensions.
#include <algorithm>

#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/ops/windows.h>

namespace lockstep {

using namespace detail;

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
  require_spatial(op, input, 2);
  const Window window = make_window(op, size, options.stride.value_or(size), options.padding, 1);
  if (2 * window.padding[0] > size.height || 2 * window.padding[1] > size.width) {
    fail("{}: padding ({}, {}) is more than half of the window ({}, {})", op, window.padding[0],
         window.padding[1], size.height, size.width);
  }
  const Shape result = windowed_shape(op, input.shape(), window, options.ceil_mode);
  return pool(op, kind, {window, false, options.count_include_pad}, input, {result[2], result[3]});
}

Tensor pool_to_size(const char* op, Kind kind, const Tensor& input, args::Size2d size) {
  require_spatial(op, input, 2);
  if (size.height < 1 || size.width < 1) {
    fail("{}: the output size must be positive, not ({}, {})", op, size.height, size.width);
  }
  return pool(op, kind, {.adaptive = true}, input, size);
}

Tensor pool_signals(const char* op, Kind kind, const Tensor& input, std::int64_t size,
                    const Pool1dOptions& options) {
  require_spatial(op, input, 1);
  const Pool2dOptions one_row{args::Size2d(1, options.stride.value_or(size)),
                              {0, options.padding},
                              options.count_include_pad,
                              options.ceil_mode};
  return pool_by_window(op, kind, input.unsqueeze(2), {1, size}, one_row).squeeze(2);
}

Tensor pool_signals_to_size(const char* op, Kind kind, const Tensor& input, std::int64_t size) {
  require_spatial(op, input, 1);
  return pool_to_size(op, kind, input.unsqueeze(2), {1, size}).squeeze(2);
}

/// A maximum and a mean are separable, so volumes are pooled within planes and then along the
/// depth. `along_depth` is given images whose rows are whole planes.
Tensor pool_separably(const char* op, const Tensor& input, auto within_planes, auto along_depth) {
  require_spatial(op, input, 3);
  const Tensor volumes =
      volumes_of(within_planes(planes_of(widened(input))), input.size(0), input.size(2));
  return along_depth(volumes.flatten(3))
      .unflatten(3, {volumes.size(3), volumes.size(4)})
      .to(input.dtype());
}

Tensor pool_volumes(const char* op, Kind kind, const Tensor& input, args::Size3d size,
                    const Pool3dOptions& options) {
  const args::Size3d stride = options.stride.value_or(size);
  const auto by = [&](args::Size2d window, args::Size2d step, args::Size2d padding) {
    return [=](const Tensor& images) {
      return pool_by_window(op, kind, images, window,
                            {step, padding, options.count_include_pad, options.ceil_mode});
    };
  };
  return pool_separably(op, input, by(plane_of(size), plane_of(stride), plane_of(options.padding)),
                        by({size.depth, 1}, {stride.depth, 1}, {options.padding.depth, 0}));
}

Tensor pool_volumes_to_size(const char* op, Kind kind, const Tensor& input, args::Size3d size) {
  return pool_separably(
      op, input,
      [&](const Tensor& images) { return pool_to_size(op, kind, images, plane_of(size)); },
      [&](const Tensor& images) {
        return pool_to_size(op, kind, images, {size.depth, images.size(3)});
      });
}

}  // namespace

Tensor max_pool1d(const args::Operand& input, std::int64_t window, Pool1dOptions options) {
  return pool_signals("max_pool1d", Kind::max, input, window, options);
}

Tensor adaptive_max_pool1d(const args::Operand& input, std::int64_t output_size) {
  return pool_signals_to_size("adaptive_max_pool1d", Kind::max, input, output_size);
}

Tensor avg_pool1d(const args::Operand& input, std::int64_t window, Pool1dOptions options) {
  return pool_signals("avg_pool1d", Kind::average, input, window, options);
}

Tensor adaptive_avg_pool1d(const args::Operand& input, std::int64_t output_size) {
  return pool_signals_to_size("adaptive_avg_pool1d", Kind::average, input, output_size);
}

Tensor max_pool3d(const args::Operand& input, args::Size3d window, Pool3dOptions options) {
  return pool_volumes("max_pool3d", Kind::max, input, window, options);
}

Tensor adaptive_max_pool3d(const args::Operand& input, args::Size3d output_size) {
  return pool_volumes_to_size("adaptive_max_pool3d", Kind::max, input, output_size);
}

Tensor avg_pool3d(const args::Operand& input, args::Size3d window, Pool3dOptions options) {
  return pool_volumes("avg_pool3d", Kind::average, input, window, options);
}

Tensor adaptive_avg_pool3d(const args::Operand& input, args::Size3d output_size) {
  return pool_volumes_to_size("adaptive_avg_pool3d", Kind::average, input, output_size);
}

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
