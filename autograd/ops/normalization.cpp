// Layer norm, RMS norm, group norm and batch norm, and division by a vector norm.
#include <limits>

#include <lockstep/array/backend/backend.h>
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/support.h>

namespace lockstep {

using namespace detail;

namespace {

Tensor affine(Tensor x, const Tensor& weight, const Tensor& bias) {
  if (weight.defined()) x = x * weight;
  return bias.defined() ? x + bias : x;
}

Tensor affine_per_channel(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto spread = [&](const Tensor& values) {
    return values.defined() ? per_channel(values, x) : values;
  };
  return affine(x, spread(weight), spread(bias));
}

/// The textbook formula of both norms on {x, weight, bias}, for higher derivatives.
Tensor norm_formula(const Tensors& inputs, int dim, bool centred, double eps) {
  const Tensor x = centred ? inputs[0] - inputs[0].mean(dim, true) : inputs[0];
  return affine(x * rsqrt(x.pow(2).mean(dim, true) + eps), inputs[1], inputs[2]);
}

/// Takes {x, weight, bias}, with x [rows, n]. It serves RMS norm too.
class LayerNormNode final : public Builtin {
 public:
  LayerNormNode(const char* op, const LayerNormParams& params) : Builtin(op), params_(params) {}

  Tensors forward(const Tensors& inputs) override {
    const Forward result =
        dispatch(op(), &OpKernels::layer_norm, params_, contiguous_array(inputs[0]),
                 contiguous_array(inputs[1]), contiguous_array(inputs[2]));
    save_for_backward({inputs[0], inputs[1], inputs[2], Tensor(result.saved)});
    return {Tensor(result.output)};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    if (is_grad_enabled()) {
      const auto formula = [&](const Tensors& in) {
        return norm_formula(in, 1, params_.centred, params_.eps);
      };
      return differentiate(formula, {saved[0], saved[1], saved[2]}, grads[0]);
    }
    const auto buffer = [&](std::size_t input) {
      return Output(needs_input_grad(input) ? gradient_buffer(*this, input) : Array());
    };
    const Output weight_grad = buffer(1);
    const Output bias_grad = buffer(2);
    const Array x_grad = dispatch(op(), &OpKernels::layer_norm_backward, params_,
                                  contiguous_array(grads[0]), contiguous_array(saved[0]),
                                  contiguous_array(saved[1]), saved[3], weight_grad, bias_grad);
    return {Tensor(x_grad), Tensor(weight_grad), Tensor(bias_grad)};
  }

 private:
  LayerNormParams params_;
};

/// Takes {x, weight, bias}, with x [n, channels, positions].
class GroupNormNode final : public Builtin {
 public:
  explicit GroupNormNode(const GroupNormParams& params) : Builtin("group_norm"), params_(params) {}

  Tensors forward(const Tensors& inputs) override {
    const Forward result = dispatch(op(), &OpKernels::group_norm, params_, inputs[0],
                                    contiguous_array(inputs[1]), contiguous_array(inputs[2]));
    save_for_backward({inputs[0], inputs[1], inputs[2], Tensor(result.saved)});
    return {Tensor(result.output)};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    if (is_grad_enabled()) {
      const auto formula = [&](const Tensors& in) {
        const Tensor rows =
            in[0].unflatten(1, {params_.groups, in[0].size(1) / params_.groups}).flatten(2);
        const Tensor normalized = norm_formula({rows, {}, {}}, 2, true, params_.eps);
        return affine_per_channel(normalized.reshape(in[0].shape()), in[1], in[2]);
      };
      return differentiate(formula, {saved[0], saved[1], saved[2]}, grads[0]);
    }
    const GroupNormGrads found = dispatch(op(), &OpKernels::group_norm_backward, params_, grads[0],
                                          saved[0], contiguous_array(saved[1]), saved[3]);
    return {Tensor(found.input), Tensor(found.affine.weight), Tensor(found.affine.bias)};
  }

 private:
  GroupNormParams params_;
};

/// Takes {x, weight, bias}, with x [rows, channels]. Also returns the mean and the variance.
class BatchNormNode final : public Builtin {
 public:
  explicit BatchNormNode(double eps) : Builtin("batch_norm"), eps_(eps) {}

  Tensors forward(const Tensors& inputs) override {
    const BatchNormForward result =
        dispatch(op(), &OpKernels::batch_norm, eps_, contiguous_array(inputs[0]),
                 contiguous_array(inputs[1]), contiguous_array(inputs[2]));
    const Tensor mean(result.mean);
    const Tensor variance(result.variance);
    save_for_backward({inputs[0], inputs[1], inputs[2], mean, Tensor(result.inverse_deviation)});
    mark_non_differentiable({mean, variance});
    return {Tensor(result.output), mean, variance};
  }

  Tensors backward(const Tensors& grads) override {
    const Tensors saved = saved_tensors();
    if (is_grad_enabled()) {
      const auto formula = [&](const Tensors& in) {
        return norm_formula({widened(in[0]), in[1], in[2]}, 0, true, eps_);
      };
      return differentiate(formula, {saved[0], saved[1], saved[2]}, grads[0]);
    }
    const Array grad = contiguous_array(grads[0]);
    Array x_grad;
    if (needs_input_grad(0)) {
      const bool reuses = may_overwrite(grads[0]) && grad.dtype() == saved[0].dtype();
      x_grad = reuses ? grad : empty_beside(saved[0], grad.shape());
    }
    const AffineGrads found =
        dispatch(op(), &OpKernels::batch_norm_backward, grad, contiguous_array(saved[0]),
                 contiguous_array(saved[1]), saved[3], saved[4], Output(x_grad));
    return {Tensor(x_grad), Tensor(found.weight), Tensor(found.bias)};
  }

 private:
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
    const bool is_flat = !values.defined() || values.dim() == 1;
    return kernel_operand(OpFamily::layer_norm, is_flat ? values : values.flatten());
  };
  const Shape rows{shape.slice(0, shape.size() - trailing.size()).numel(), trailing.numel()};
  const Tensors inputs{kernel_operand(OpFamily::layer_norm, input).reshape(rows), flat(weight),
                       flat(bias)};
  const LayerNormParams params{eps, centred};
  return apply<LayerNormNode>(inputs, op, params)[0].reshape(shape).to(input.dtype());
}

void require_channels(const char* op, const Tensor& input, const Tensor& weight,
                      const Tensor& bias) {
  require_same_float(op, input);
  for (const Tensor& parameter : {weight, bias}) {
    if (!parameter.defined() || parameter.dtype() == autocast_up_dtype(input)) continue;
    fail("{}: needs operands of one dtype, not {} and {}", op, autocast_up_dtype(input),
         parameter.dtype());
  }
  if (input.dim() < 2)
    fail("{}: the input has shape {}, not [n, channels, ...]", op, input.shape());
  require_shape(op, "weight", weight, {input.size(1)});
  require_shape(op, "bias", bias, {input.size(1)});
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
  if (input.numel() == 0) return affine_per_channel(input.clone(), weight, bias);
  const Tensor positions = widened(input).reshape({input.size(0), input.size(1), -1});
  const Tensors results = apply<GroupNormNode>({positions, widened(weight), widened(bias)},
                                               GroupNormParams{groups, eps});
  return results[0].reshape(input.shape()).to(input.dtype());
}

Tensor batch_norm(const Tensor& input, const Tensor& running_mean, const Tensor& running_var,
                  const Tensor& weight, const Tensor& bias, BatchNormOptions options) {
  constexpr const char* op = "batch_norm";
  require_channels(op, input, weight, bias);
  const Dtype dtype = autocast_up_dtype(input);
  require_shape(op, "running mean", running_mean, {input.size(1)});
  require_shape(op, "running variance", running_var, {input.size(1)});
  if (!options.training) {
    require_defined(op, running_mean);
    require_defined(op, running_var);
    const Tensor scale = affine(rsqrt(running_var + options.eps), weight, {});
    return affine_per_channel(input.to(dtype) - per_channel(running_mean, input), scale, bias)
        .to(dtype);
  }

  const std::int64_t count = input.shape().erased(1).numel();
  // An empty batch has no statistics.
  if (count == 0) return affine_per_channel(input.to(dtype), weight, bias);
  if (count == 1) {
    fail("{}: training needs more than one value for each channel, but the shape is {}", op,
         input.shape());
  }
  const Shape order = all_dims(input).erased(1).inserted(input.dim() - 1, 1);
  const Tensor moved = kernel_operand(OpFamily::batch_norm, input).permute(order);
  const Tensors results = apply<BatchNormNode>(
      {moved.reshape({count, input.size(1)}), widened(weight), widened(bias)}, options.eps);
  {
    const NoGrad unrecorded;
    const double unbias = static_cast<double>(count) / static_cast<double>(count - 1);
    if (running_mean.defined()) running_mean.lerp_(results[1], options.momentum);
    if (running_var.defined()) running_var.lerp_(results[2] * unbias, options.momentum);
  }
  return results[0].reshape(moved.shape()).permute(inverse_permutation(order)).to(dtype);
}

Tensor instance_norm(const args::Operand& input, const Tensor& weight, const Tensor& bias,
                     double eps) {
  constexpr const char* op = "instance_norm";
  require_channels(op, input, weight, bias);
  if (input.shape().erased(0).erased(0).numel() == 1) {
    fail("{}: needs more than one value in each channel of a sample, but the shape is {}", op,
         input.shape());
  }
  return group_norm(input, std::max<std::int64_t>(input.size(1), 1), weight, bias, eps);
}

Tensor normalize(const args::Operand& input, NormalizeOptions options) {
  require_same_float("normalize", input);
  const Tensor x = widened(input);
  return (x / clamp_min(x.norm(options.p, options.dim, true), options.eps)).to(input.dtype());
}

Tensor cosine_similarity(const args::Operand& a, const Tensor& b, std::int64_t dim, double eps) {
  require_same_float("cosine_similarity", a, {b});
  const Tensors both = broadcast_tensors({widened(a), widened(b)});
  const NormalizeOptions options{.dim = wrap_dim("cosine_similarity", dim, both[0].shape()),
                                 .eps = eps};
  return (normalize(both[0], options) * normalize(both[1], options)).sum(dim).to(a.dtype());
}

}  // namespace lockstep
