#include <limits>

#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/images.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor affine(Tensor x, const Tensor& weight, const Tensor& bias) {
  if (weight.defined()) x = x * weight;
  return bias.defined() ? x + bias : x;
}

/// What both fused kernels compute, from {x, weight, bias}.
Tensor normalize_plainly(const Tensors& inputs, int dim, bool centred, double eps) {
  const Tensor x = centred ? inputs[0] - inputs[0].mean(dim, true) : inputs[0];
  return affine(x * rsqrt(x.pow(2).mean(dim, true) + eps), inputs[1], inputs[2]);
}

/// Takes {x, weight, bias}, with x [rows, n].
class NormalizeRows final : public Builtin {
 public:
  NormalizeRows(const char* op, bool centred, double eps)
      : Builtin(op), centred_(centred), eps_(eps) {}

  Tensors forward(const Tensors& inputs) override {
    const Array x = contiguous_array(inputs[0]);
    const Array moments = Array::empty({x.size(0), 2}, x.dtype(), x.device());
    const Array result = Array::empty(x.shape(), x.dtype(), x.device());
    launch(op(), &Kernels::normalize_rows, x, contiguous_array(inputs[1]),
           contiguous_array(inputs[2]), eps_, centred_, Output(moments), Output(result));
    save_for_backward({inputs[0], inputs[1], inputs[2], Tensor(moments)});
    return {Tensor(result)};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    if (is_grad_enabled()) {
      const auto plainly = [&](const Tensors& in) {
        return normalize_plainly(in, 1, centred_, eps_);
      };
      return differentiate(plainly, {saved[0], saved[1], saved[2]}, grads[0]);
    }
    const auto buffer = [&](std::size_t input) {
      return Output(needs_input_grad(input) ? gradient_buffer(*this, input) : Array());
    };
    const Output x_grad(Array::empty(saved[0].shape(), saved[0].dtype(), saved[0].device()));
    const Output weight_grad = buffer(1);
    const Output bias_grad = buffer(2);
    launch(op(), &Kernels::normalize_rows_gradient, contiguous_array(grads[0]),
           contiguous_array(saved[0]), contiguous_array(saved[1]), array_of(saved[3]), centred_,
           x_grad, weight_grad, bias_grad);
    return {Tensor(x_grad), Tensor(weight_grad), Tensor(bias_grad)};
  }

 private:
  bool centred_;
  double eps_;
};

/// Takes {x, weight, bias}, with x [rows, channels]. Also returns the mean and the variance.
class NormalizeColumns final : public Builtin {
 public:
  explicit NormalizeColumns(double eps) : Builtin("batch_norm"), eps_(eps) {}

  Tensors forward(const Tensors& inputs) override {
    const Tensor x = inputs[0].contiguous();
    // One pass gives both moments about a guess at the mean. That of a sixteenth of the rows is
    // always within four deviations, so the subtraction below cancels little.
    const Tensor guess =
        x.slice(0, 0, std::max<std::int64_t>(divide_up(x.size(0), 16), 256)).mean(0);
    const Tensor averages = moments(x, guess, {}) / x.size(0);
    const Tensor miss = averages.select(0, 0);
    const Tensor mean = guess + miss;
    const Tensor variance = relu(averages.select(0, 1) - miss * miss);
    const Tensor inverse_deviation = rsqrt(variance + eps_);
    const Tensor shift = inputs[2].defined() ? inputs[2] : zeros_like(mean);
    save_for_backward({inputs[0], inputs[1], inputs[2], mean, inverse_deviation});
    mark_non_differentiable({mean, variance});
    const Tensor result = empty_rows(x);
    combine(result, x, mean, affine(inverse_deviation, inputs[1], {}), shift);
    return {result, mean, variance};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    if (is_grad_enabled()) {
      const auto plainly = [&](const Tensors& in) { return normalize_plainly(in, 0, true, eps_); };
      return differentiate(plainly, {saved[0], saved[1], saved[2]}, grads[0]);
    }
    const Tensor x = saved[0].contiguous();
    const Tensor grad = grads[0].contiguous();
    const Tensor& mean = saved[3];
    const Tensor& inverse_deviation = saved[4];
    const Tensor sums = moments(x, mean, grad);
    const Tensor bias_grad = sums.select(0, 0);
    const Tensor weight_grad = sums.select(0, 1) * inverse_deviation;
    if (!needs_input_grad(0)) return {{}, weight_grad, bias_grad};

    // scale (grad - mean(grad) - normalised mean(grad normalised))
    const Tensor scale = affine(inverse_deviation, saved[1], {});
    const Tensor share = scale / -x.size(0);
    const Tensor x_grad = may_overwrite(grads[0]) ? grad : empty_rows(x);
    combine(x_grad, x, mean, share * weight_grad * inverse_deviation, share * bias_grad, grad,
            scale);
    return {x_grad, weight_grad, bias_grad};
  }

 private:
  Tensor moments(const Tensor& x, const Tensor& centre, const Tensor& y) const {
    const Output sums(Array::empty({2, x.size(1)}, x.dtype(), x.device()));
    launch(op(), &Kernels::batch_norm_sums, array_of(x), array_of(centre), contiguous_array(y),
           sums);
    return Tensor(sums);
  }

  static Tensor empty_rows(const Tensor& x) {
    return Tensor(Array::empty(x.shape(), x.dtype(), x.device()));
  }

  void combine(const Tensor& result, const Tensor& x, const Tensor& centre, const Tensor& scale,
               const Tensor& shift, const Tensor& y = {}, const Tensor& y_scale = {}) const {
    launch(op(), &Kernels::batch_norm_affine, array_of(x), array_of(centre),
           contiguous_array(scale), contiguous_array(shift), contiguous_array(y),
           contiguous_array(y_scale), Output(result));
  }

  double eps_;
};

Tensor normalize_trailing(const char* op, const Tensor& given_input, const Shape& trailing,
                          const Tensor& weight, const Tensor& bias, bool centred, double eps) {
  const Tensor input = autocast_up(given_input);
  require_same_float(op, input, {weight, bias});
  const Shape shape = input.shape();
  if (trailing.size() > shape.size() ||
      shape.slice(shape.size() - trailing.size(), shape.size()) != trailing) {
    fail("{}: an input of shape {} does not end in {}", op, shape, trailing);
  }
  require_shape(op, "weight", weight, trailing);
  require_shape(op, "bias", bias, trailing);
  const auto flat = [](const Tensor& values) {
    return widened(values.defined() && values.dim() != 1 ? values.flatten() : values);
  };
  const Shape rows{shape.slice(0, shape.size() - trailing.size()).numel(), trailing.numel()};
  const Tensors inputs{widened(input).reshape(rows), flat(weight), flat(bias)};
  return apply<NormalizeRows>(inputs, op, centred, eps)[0].reshape(shape).to(input.dtype());
}

void require_channels(const char* op, const Tensor& input, const Tensor& weight,
                      const Tensor& bias) {
  require_same_float(op, input, {weight, bias});
  if (input.dim() < 2)
    fail("{}: the input has shape {}, not [n, channels, ...]", op, input.shape());
  require_shape(op, "weight", weight, {input.size(1)});
  require_shape(op, "bias", bias, {input.size(1)});
}

Tensor affine_per_channel(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto spread = [&](const Tensor& values) {
    return values.defined() ? per_channel(values, x) : values;
  };
  return affine(x, spread(weight), spread(bias));
}

}  // namespace

Tensor layer_norm(const Tensor& input, Shape normalized_shape, const Tensor& weight,
                  const Tensor& bias, double eps) {
  return normalize_trailing("layer_norm", input, normalized_shape, weight, bias, true, eps);
}

Tensor rms_norm(const Tensor& input, Shape normalized_shape, const Tensor& weight,
                std::optional<double> eps) {
  require_defined("rms_norm", input);
  const double precision = input.dtype() == Dtype::float64 ? std::numeric_limits<double>::epsilon()
                                                           : std::numeric_limits<float>::epsilon();
  return normalize_trailing("rms_norm", input, normalized_shape, weight, {}, false,
                            eps.value_or(precision));
}

Tensor group_norm(const Tensor& given_input, std::int64_t groups, const Tensor& weight,
                  const Tensor& bias, double eps) {
  const Tensor input = autocast_up(given_input);
  constexpr const char* op = "group_norm";
  require_channels(op, input, weight, bias);
  if (groups < 1 || input.size(1) % groups != 0) {
    fail("{}: the channels of shape {} do not divide into {} groups", op, input.shape(), groups);
  }
  const std::int64_t size = input.shape().erased(0).numel() / groups;
  const Tensor rows = input.reshape({input.size(0) * groups, size});
  const Tensor normalized = normalize_trailing(op, rows, {size}, {}, {}, true, eps);
  return affine_per_channel(normalized.reshape(input.shape()), weight, bias);
}

Tensor batch_norm(const Tensor& given_input, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, BatchNormOptions options) {
  const Tensor input = autocast_up(given_input);
  constexpr const char* op = "batch_norm";
  require_channels(op, input, weight, bias);
  require_shape(op, "running mean", running_mean, {input.size(1)});
  require_shape(op, "running variance", running_var, {input.size(1)});
  if (!options.training) {
    require_defined(op, running_mean);
    require_defined(op, running_var);
    const Tensor scale = affine(rsqrt(running_var + options.eps), weight, {});
    return affine_per_channel(input - per_channel(running_mean, input), scale, bias)
        .to(input.dtype());
  }

  const std::int64_t count = input.shape().erased(1).numel();
  if (count == 0) return affine_per_channel(input, weight, bias);  // A rank that has no samples.
  if (count == 1) {
    fail("{}: training needs more than one value for each channel, but the shape is {}", op,
         input.shape());
  }
  Shape order;
  for (int dim = 0; dim < input.dim(); ++dim) order.push_back(dim);
  order = order.erased(1).inserted(order.size() - 1, 1);
  const Tensor moved = widened(input).permute(order);
  const Tensors results = apply<NormalizeColumns>(
      {moved.reshape({count, input.size(1)}), widened(weight), widened(bias)}, options.eps);
  {
    const NoGrad unrecorded;
    const double unbias = static_cast<double>(count) / static_cast<double>(count - 1);
    if (running_mean.defined()) running_mean.lerp_(results[1], options.momentum);
    if (running_var.defined()) running_var.lerp_(results[2] * unbias, options.momentum);
  }
  return results[0].reshape(moved.shape()).permute(inverse_permutation(order)).to(input.dtype());
}

}  // namespace lockstep
