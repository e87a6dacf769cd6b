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

Tensor tanh_slope(const At& at) {
  if (!is_grad_enabled()) return fused_slope(functor::TanhGrad{}, at, at.result);
  return at.grad * (1 - at.result.pow(2));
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
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * sigmoid(at.a); }};
  return pointwise({"softplus", functor::Softplus{}, slope}, {x});
}

Tensor relu(const Tensor& x) {
  return pointwise({"relu", functor::Relu{}, {reads_result, relu_slope}}, {x});
}

Tensor leaky_relu(const Tensor& x, double negative_slope) {
  require_same_float("leaky_relu", x);
  return where(x > 0, x, x * negative_slope);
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

/// x where it is positive, and otherwise `scale` expm1(`rate` x).
Tensor exponential_unit(const Tensor& x, double scale, double rate) {
  // Masking keeps a large x from overflowing in the branch that is not chosen.
  const Tensor is_curved = x <= 0;
  return where(is_curved, scale * expm1(rate * where(is_curved, x, 0)), x);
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
  return in_float32("elu", input, [=](const Tensor& x) { return exponential_unit(x, alpha, 1); });
}

Tensor celu(const args::Operand& input, double alpha) {
  if (alpha == 0) fail("celu: alpha must not be 0");
  return in_float32("celu", input,
                    [=](const Tensor& x) { return exponential_unit(x, alpha, 1 / alpha); });
}

Tensor selu(const args::Operand& input) {
  constexpr double alpha = 1.6732632423543772;
  constexpr double scale = 1.0507009873554805;
  return in_float32("selu", input,
                    [=](const Tensor& x) { return scale * exponential_unit(x, alpha, 1); });
}

Tensor hardtanh(const args::Operand& x, double low, double high) {
  if (!(low <= high)) fail("hardtanh: the lower bound {} is above the upper bound {}", low, high);
  // Unlike clamp(), it passes no gradient at a bound.
  const Tensor bounded = masked_fill(masked_fill(x.detach(), x < low, low), x > high, high);
  return where(logical_and(x > low, x < high), x, bounded);
}

Tensor relu6(const args::Operand& x) { return hardtanh(x, 0, 6); }

Tensor hardsigmoid(const args::Operand& input) {
  return in_float32("hardsigmoid", input,
                    [](const Tensor& x) { return (hardtanh(x, -3, 3) + 3) / 6; });
}

Tensor hardswish(const args::Operand& input) {
  return in_float32("hardswish", input, [](const Tensor& x) { return x * hardsigmoid(x); });
}

Tensor mish(const args::Operand& input) {
  return in_float32("mish", input, [](const Tensor& x) { return x * tanh(softplus(x)); });
}

Tensor logsigmoid(const args::Operand& x) { return 0 - softplus(-x); }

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
  return where(x > 0, x, x * along(weight, 1, x.dim()));
}

Tensor dropout(const Tensor& x, double p) {
  require_defined("dropout", x);
  return drop("dropout", x, p, x.shape());
}

Tensor dropout2d(const args::Operand& x, double p) { return drop_channels("dropout2d", x, p, 4); }
Tensor dropout3d(const args::Operand& x, double p) { return drop_channels("dropout3d", x, p, 5); }

}  // namespace lockstep
