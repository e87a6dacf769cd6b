// Element-wise functions of one tensor, activations among them.
#include <numbers>

#include <lockstep/array/backend/draw.h>
#include <lockstep/autograd/ops/pointwise.h>

namespace lockstep {

using namespace detail;

namespace {

constexpr Partial flat{nothing, [](const At& at) { return zeros_like(at.grad); }};

/// Integers are whole already, and float32 would lose the digits of large ones.
Tensor to_whole(const char* op, Functor rounding, const Tensor& x) {
  require_defined(op, x);
  return is_floating(x.dtype()) ? pointwise({op, rounding, flat}, {x}) : x.clone();
}

}  // namespace

Tensor sign(const Tensor& x) { return pointwise({"sign", functor::Sign{}, flat}, {x}); }
Tensor floor(const Tensor& x) { return to_whole("floor", functor::Floor{}, x); }
Tensor ceil(const Tensor& x) { return to_whole("ceil", functor::Ceil{}, x); }
Tensor round(const Tensor& x) { return to_whole("round", functor::Round{}, x); }

Tensor abs(const Tensor& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * sign(at.a); }};
  return pointwise({"abs", functor::Abs{}, slope}, {x});
}

Tensor sqrt(const Tensor& x) {
  constexpr Partial slope{reads_result, [](const At& at) { return at.grad / (2 * at.result); }};
  return pointwise({"sqrt", functor::Sqrt{}, slope}, {x});
}

Tensor rsqrt(const Tensor& x) {
  constexpr Partial slope{reads_result,
                          [](const At& at) { return at.grad * at.result.pow(3) / -2; }};
  return pointwise({"rsqrt", functor::Rsqrt{}, slope}, {x});
}

Tensor exp(const Tensor& x) {
  constexpr Partial slope{reads_result, [](const At& at) { return at.grad * at.result; }};
  return pointwise({"exp", functor::Exp{}, slope}, {x});
}

Tensor expm1(const Tensor& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * exp(at.a); }};
  return pointwise({"expm1", functor::Expm1{}, slope}, {x});
}

Tensor log(const Tensor& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad / at.a; }};
  return pointwise({"log", functor::Log{}, slope}, {x});
}

Tensor log1p(const Tensor& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad / (1 + at.a); }};
  return pointwise({"log1p", functor::Log1p{}, slope}, {x});
}

Tensor sin(const Tensor& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * cos(at.a); }};
  return pointwise({"sin", functor::Sin{}, slope}, {x});
}

Tensor cos(const Tensor& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return -at.grad * sin(at.a); }};
  return pointwise({"cos", functor::Cos{}, slope}, {x});
}

Tensor tan(const Tensor& x) {
  constexpr Partial slope{reads_result,
                          [](const At& at) { return at.grad * (1 + at.result.pow(2)); }};
  return pointwise({"tan", functor::Tan{}, slope}, {x});
}

Tensor atan(const Tensor& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad / (1 + at.a.pow(2)); }};
  return pointwise({"atan", functor::Atan{}, slope}, {x});
}

Tensor erf(const Tensor& x) {
  constexpr Partial slope{reads_a, [](const At& at) {
                            return at.grad * (2 * std::numbers::inv_sqrtpi) * exp(-at.a.pow(2));
                          }};
  return pointwise({"erf", functor::Erf{}, slope}, {x});
}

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
