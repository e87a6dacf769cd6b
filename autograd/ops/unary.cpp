#include <numbers>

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

}  // namespace lockstep
