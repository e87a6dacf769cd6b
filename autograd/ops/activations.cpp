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

Tensor dropout(const Tensor& x, double p) {
  require_same_float("dropout", x);
  require_fraction("dropout", "the probability", p);
  if (p == 0) return x;
  const Distribution keep{Distribution::Kind::bernoulli, 1 - p, p < 1 ? 1 / (1 - p) : 0};
  return x * Tensor(random_array(keep, x.shape(), x.dtype(), x.device(), default_generator()));
}

}  // namespace lockstep
