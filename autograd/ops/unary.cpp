// The mathematical functions of one tensor.
#include <numbers>

#include <lockstep/autograd/ops/pointwise.h>

namespace lockstep {

using namespace detail;

namespace {

/// Integers are whole already, and float32 would lose the digits of large ones.
Tensor to_whole(const char* op, Functor rounding, const Tensor& x) {
  require_defined(op, x);
  return is_floating(x.dtype()) ? pointwise({op, rounding, piecewise_constant}, {x}) : x.clone();
}

}  // namespace

Tensor sign(const Tensor& x) {
  return pointwise({"sign", functor::Sign{}, piecewise_constant}, {x});
}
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

Tensor erfc(const args::Operand& x) {
  constexpr Partial slope{reads_a, [](const At& at) {
                            return at.grad * (-2 * std::numbers::inv_sqrtpi) * exp(-at.a.pow(2));
                          }};
  return pointwise({"erfc", functor::Erfc{}, slope}, {x});
}

Tensor exp2(const args::Operand& x) {
  constexpr Partial slope{reads_result, [](const At& at) {
                            const Tensor ln2 = constant("exp2", at.result, std::numbers::ln2);
                            return trilinear<functor::MulThree>(at.grad, at.result, ln2);
                          }};
  return pointwise({"exp2", functor::Exp2{}, slope}, {x});
}

Tensor log2(const args::Operand& x) {
  constexpr Partial slope{reads_a,
                          [](const At& at) { return at.grad / (at.a * std::numbers::ln2); }};
  return pointwise({"log2", functor::Log2{}, slope}, {x});
}

Tensor log10(const args::Operand& x) {
  constexpr Partial slope{reads_a,
                          [](const At& at) { return at.grad / (at.a * std::numbers::ln10); }};
  return pointwise({"log10", functor::Log10{}, slope}, {x});
}

Tensor asin(const args::Operand& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * rsqrt(1 - at.a.pow(2)); }};
  return pointwise({"asin", functor::Asin{}, slope}, {x});
}

Tensor acos(const args::Operand& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return -at.grad * rsqrt(1 - at.a.pow(2)); }};
  return pointwise({"acos", functor::Acos{}, slope}, {x});
}

Tensor sinh(const args::Operand& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * cosh(at.a); }};
  return pointwise({"sinh", functor::Sinh{}, slope}, {x});
}

Tensor cosh(const args::Operand& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * sinh(at.a); }};
  return pointwise({"cosh", functor::Cosh{}, slope}, {x});
}

Tensor asinh(const args::Operand& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * rsqrt(at.a.pow(2) + 1); }};
  return pointwise({"asinh", functor::Asinh{}, slope}, {x});
}

Tensor acosh(const args::Operand& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad * rsqrt(at.a.pow(2) - 1); }};
  return pointwise({"acosh", functor::Acosh{}, slope}, {x});
}

Tensor atanh(const args::Operand& x) {
  constexpr Partial slope{reads_a, [](const At& at) { return at.grad / (1 - at.a.pow(2)); }};
  return pointwise({"atanh", functor::Atanh{}, slope}, {x});
}

Tensor trunc(const args::Operand& x) { return to_whole("trunc", functor::Trunc{}, x); }
Tensor square(const args::Operand& x) { return x.pow(2); }
Tensor reciprocal(const args::Operand& x) { return 1.0 / x; }

Tensor frac(const args::Operand& x) {
  require_same_float("frac", x);
  return x - trunc(x.detach());
}

}  // namespace lockstep
