#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/ops/images.h>

namespace lockstep {

using namespace detail;

namespace {

// Until the public functions at the end, images are [n, height, width, channels].

class MaxPool final : public Builtin {
 public:
  MaxPool(const char* op, const Pooling& pooling, const Shape& result)
      : Builtin(op), pooling_(pooling), result_(result) {}

  Tensors forward(const Tensors& inputs) override {
    const Tensor& images = inputs[0];
    const bool fused =
        has_fused_kernels(images.device()) && images.size(1) * images.size(2) <= INT32_MAX;
    const Array result = Array::empty(result_, images.dtype(), images.device());
    const Array places =
        Array::empty(result_, fused ? Dtype::int32 : Dtype::int64, images.device());
    launch(op(), &Kernels::max_pool, pooling_, array_of(images), Output(places), Output(result));
    save_for_backward({Tensor(places)});
    return {Tensor(result)};
  }

  Tensors backward(const Tensors& grads) override {
    const Shape& input = input_spec(0).shape;
    const Tensor places = saved_tensors()[0];
    if (places.dtype() == Dtype::int32 && !is_grad_enabled()) {
      const Output spread(Array::empty(input, grads[0].dtype(), grads[0].device()));
      launch(op(), &FusedKernels::max_unpool, pooling_, contiguous_array(grads[0]),
             array_of(places), spread);
      return {Tensor(spread)};
    }
    const Tensor index = places.to(Dtype::int64).flatten(1, 2);
    return {
        spread_along(op(), grads[0].flatten(1, 2), 1, index, input[1] * input[2]).reshape(input)};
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
        Array y = Array::empty(result, x.dtype(), x.device());
        launch(op, transposed ? &Kernels::average_pool_transposed : &Kernels::average_pool, pooling,
               x.contiguous(), Output(y));
        return y;
      },
      [=](const Tensor& grad, const Spec& input) {
        return average(op, pooling, grad, input.shape, !transposed);
      });
}

enum class Kind { max, average };

/// At least as many as the windows that cover one pixel. Its gradient has a term from each.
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
  const Tensor images = channels_last(has_long_sums ? input.to(Dtype::float64) : widened(input));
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
  const Shape result = slid_shape(op, input.shape(), window);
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
