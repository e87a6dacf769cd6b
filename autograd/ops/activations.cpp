// Activation functions and dropout.
#include <algorithm>
#include <numbers>

#include <lockstep/array/backend/draw.h>
#include <lockstep/autograd/ops/pointwise.h>

namespace lockstep {

using namespace detail;

namespace {

// Where a fused kernel exists, the formula is needed only for higher derivatives.

Tensor relu_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::ReluGrad{}, at, at.result);
  return masked_fill(at.grad, at.result <= 0, 0);
}

Tensor gelu_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::GeluGrad{}, at, at.a);
  const Tensor u = at.a / std::numbers::sqrt2;
  return at.grad * ((1 + erf(u)) / 2 + u * exp(-u.pow(2)) * std::numbers::inv_sqrtpi);
}

Tensor gelu_tanh_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::GeluTanhGrad{}, at, at.a);
  using functor::GeluTanh;
  const Tensor square = at.a.pow(2);
  const Tensor gate = sigmoid(at.a * (GeluTanh::linear + GeluTanh::cubic * square));
  return at.grad * gate *
         (1 + at.a * (1 - gate) * (GeluTanh::linear + 3 * GeluTanh::cubic * square));
}

/// It is an op of its own, since the losses of physics differentiate tanh several times.
Tensor tanh_backward(const Tensor& grad, const Tensor& y) {
  constexpr Partial by_grad{reads_b, [](const At& at) {
                              return is_grad_enabled() ? tanh_backward(at.grad, at.b)
                                                       : fused_slope(functor::TanhGrad{}, at, at.b);
                            }};
  constexpr Partial by_y{reads_a | reads_b, [](const At& at) {
                           return trilinear<functor::TanhGradGrad>(at.grad, at.a, at.b);
                         }};
  return pointwise({"tanh_backward", functor::TanhGrad{}, by_grad, by_y}, {grad, y});
}

Tensor tanh_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::TanhGrad{}, at, at.result);
  return tanh_backward(at.grad, at.result);
}

Tensor softplus_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::SoftplusGrad{}, at, at.a);
  return at.grad * sigmoid(at.a);
}

Tensor logsigmoid_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::LogSigmoidGrad{}, at, at.a);
  return at.grad * sigmoid(-at.a);
}

Tensor leaky_relu_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::LeakyReluGrad{}, at, at.a, at.b);
  return where(at.a > 0, at.grad, at.grad * at.b);
}

Tensor elu_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::EluGrad{}, at, at.a, at.b);
  // Masking keeps a large x from overflowing in the branch that is not chosen.
  const Tensor is_curved = at.a <= 0;
  return where(is_curved, at.grad * at.b * exp(where(is_curved, at.a, 0)), at.grad);
}

Tensor hardtanh_slope(const At& at) {
  if (is_grad_enabled()) return where(logical_and(at.a > at.b, at.a < at.c), at.grad, 0);
  const At above{.grad = fused_slope(functor::IfGreater{}, at, at.a, at.b),
                 .may_overwrite_grad = true};
  return fused_slope(functor::IfGreater{}, above, at.c, at.a);
}

/// A functor has too few operands for both bounds, so it serves where one follows from the other.
template <class Fused>
Tensor hardtanh_slope_by(const At& at) {
  return is_grad_enabled() ? hardtanh_slope(at) : fused_slope(Fused{}, at, at.a, at.c);
}

Tensor hardsigmoid_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::HardsigmoidGrad{}, at, at.a);
  return where(abs(at.a) < 3, at.grad / 6, 0);
}

Tensor hardswish_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::HardswishGrad{}, at, at.a);
  return where(at.a <= -3, 0, where(at.a >= 3, at.grad, at.grad * (at.a / 3 + 0.5)));
}

Tensor sigmoid_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::SigmoidGrad{}, at, at.result);
  return at.grad * at.result * (1 - at.result);
}

Tensor silu_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::SiluGrad{}, at, at.a);
  const Tensor gate = sigmoid(at.a);
  return at.grad * gate * (1 + at.a * (1 - gate));
}

}  // namespace

Tensor tanh(const Tensor& x) {
  return pointwise({"tanh", functor::Tanh{}, {reads_result, tanh_slope}}, {x});
}

Tensor sigmoid(const Tensor& x) {
  return pointwise({"sigmoid", functor::Sigmoid{}, {reads_result, sigmoid_slope}}, {x});
}

Tensor softplus(const Tensor& x) {
  return pointwise({"softplus", functor::Softplus{}, {reads_a, softplus_slope}}, {x});
}

Tensor relu(const Tensor& x) {
  return pointwise({"relu", functor::Relu{}, {reads_result, relu_slope}}, {x});
}

Tensor leaky_relu(const Tensor& x, double negative_slope) {
  require_same_float("leaky_relu", x);
  return pointwise({"leaky_relu", functor::LeakyRelu{}, {reads_a | reads_b, leaky_relu_slope}},
                   {x, constant("leaky_relu", x, negative_slope)});
}

Tensor silu(const Tensor& x) {
  return pointwise({"silu", functor::Silu{}, {reads_a, silu_slope}}, {x});
}

Tensor gelu(const Tensor& x, GeluApproximation approximation) {
  if (approximation == GeluApproximation::tanh) {
    return pointwise({"gelu", functor::GeluTanh{}, {reads_a, gelu_tanh_slope}}, {x});
  }
  return pointwise({"gelu", functor::Gelu{}, {reads_a, gelu_slope}}, {x});
}

namespace {

/// A formula of several steps, which 16-bit values should round only once.
Tensor in_float32(const char* op, const Tensor& x, auto formula) {
  require_same_float(op, x);
  return formula(widened(x)).to(x.dtype());
}

Tensor exponential_unit(const char* op, const Tensor& x, double alpha) {
  return pointwise({op, functor::Elu{}, {reads_a | reads_b, elu_slope}},
                   {x, constant(op, x, alpha)});
}

/// Multiplies by a random mask of shape `drawn`, which keeps the expected value.
Tensor drop(const char* op, const Tensor& x, double p, const Shape& drawn) {
  require_same_float(op, x);
  require_fraction(op, "the probability", p);
  if (p == 0) return x;
  const Distribution keep{Distribution::Kind::bernoulli, 1 - p, p < 1 ? 1 / (1 - p) : 0};
  return x * Tensor(random_array(keep, drawn, x.dtype(), x.device(), default_generator()));
}

Tensor drop_channels(const char* op, const Tensor& x, double p, int dims) {
  require_defined(op, x);
  if (x.dim() != dims)
    fail("{}: the input has shape {}, but needs {} dimensions", op, x.shape(), dims);
  Shape drawn = x.shape();
  std::fill(drawn.begin() + 2, drawn.end(), 1);
  return drop(op, x, p, drawn);
}

}  // namespace

Tensor elu(const args::Operand& input, double alpha) {
  return in_float32("elu", input,
                    [=](const Tensor& x) { return exponential_unit("elu", x, alpha); });
}

Tensor celu(const args::Operand& input, double alpha) {
  if (alpha == 0) fail("celu: alpha must not be 0");
  if (alpha == 1) return elu(input, 1);
  return in_float32("celu", input, [=](const Tensor& x) {
    // Masking keeps a large x from overflowing in the branch that is not chosen.
    const Tensor is_curved = x <= 0;
    return where(is_curved, alpha * expm1(where(is_curved, x, 0) / alpha), x);
  });
}

Tensor selu(const args::Operand& input) {
  constexpr double alpha = 1.6732632423543772;
  constexpr double scale = 1.0507009873554805;
  return in_float32("selu", input,
                    [=](const Tensor& x) { return scale * exponential_unit("selu", x, alpha); });
}

Tensor hardtanh(const args::Operand& x, double low, double high) {
  if (!(low <= high)) fail("hardtanh: the lower bound {} is above the upper bound {}", low, high);
  auto* slope = low == 0 ? hardtanh_slope_by<functor::Relu6Grad> : hardtanh_slope;
  if (low == -high) slope = hardtanh_slope_by<functor::HardtanhGrad>;
  // Unlike clamp(), it passes no gradient at a bound.
  return pointwise({"hardtanh", functor::Clamp{}, {reads_a | reads_b | reads_c, slope}},
                   {x, fill_value("hardtanh", x, low), fill_value("hardtanh", x, high)});
}

Tensor relu6(const args::Operand& x) { return hardtanh(x, 0, 6); }

Tensor hardsigmoid(const args::Operand& x) {
  require_same_float("hardsigmoid", x);
  return pointwise({"hardsigmoid", functor::Hardsigmoid{}, {reads_a, hardsigmoid_slope}}, {x});
}

Tensor hardswish(const args::Operand& x) {
  require_same_float("hardswish", x);
  return pointwise({"hardswish", functor::Hardswish{}, {reads_a, hardswish_slope}}, {x});
}

Tensor mish(const args::Operand& input) {
  return in_float32("mish", input, [](const Tensor& x) { return x * tanh(softplus(x)); });
}

Tensor logsigmoid(const args::Operand& x) {
  return pointwise({"logsigmoid", functor::LogSigmoid{}, {reads_a, logsigmoid_slope}}, {x});
}

Tensor softsign(const args::Operand& x) { return x / (abs(x) + 1); }

Tensor glu(const args::Operand& input, std::int64_t dim) {
  return in_float32("glu", input, [=](const Tensor& x) {
    const int axis = wrap_dim("glu", dim, x.shape());
    if (x.size(axis) % 2 != 0) fail("glu: dimension {} of shape {} has no halves", dim, x.shape());
    const Tensors halves = x.split_with_sizes({x.size(axis) / 2, x.size(axis) / 2}, axis);
    return halves[0] * sigmoid(halves[1]);
  });
}

Tensor prelu(const args::Operand& x, const Tensor& weight) {
  require_defined("prelu", weight);
  require_same_float("prelu", x, {weight});
  const std::int64_t channels = x.dim() > 1 ? x.size(1) : 1;
  if (weight.dim() > 1 || (weight.numel() != 1 && weight.numel() != channels)) {
    fail("prelu: an input of shape {} does not fit a weight of shape {}", x.shape(),
         weight.shape());
  }
  constexpr Partial by_weight{reads_a,
                              [](const At& at) { return where(at.a > 0, 0, at.grad * at.a); }};
  return pointwise(
      {"prelu", functor::LeakyRelu{}, {reads_a | reads_b, leaky_relu_slope}, by_weight},
      {x, along(weight, 1, x.dim())});
}

Tensor dropout(const Tensor& x, double p) {
  require_defined("dropout", x);
  return drop("dropout", x, p, x.shape());
}

Tensor dropout2d(const args::Operand& x, double p) { return drop_channels("dropout2d", x, p, 4); }
Tensor dropout3d(const args::Operand& x, double p) { return drop_channels("dropout3d", x, p, 5); }

}  // namespace lockstep
