#include <lockstep/autograd/ops/pointwise.h>

namespace lockstep {

using namespace detail;
using args::Number;

namespace {

constexpr Partial unchanged{nothing, [](const At& at) { return at.grad; }};
constexpr Partial negated{nothing, [](const At& at) { return -at.grad; }};

bool is_boolean(const Tensor& x) { return x.defined() && x.dtype() == Dtype::boolean; }

/// A number takes the dtype of a scalar beside it, and 16 bits may not hold it.
Tensor with_number(const char* op, const Tensor& x, Number number, auto combine) {
  require_defined(op, x);
  if (x.dim() > 0 || size_of(x.dtype()) != 2) return combine(x, constant(op, x, number));
  const Tensor wide = widened(x);
  return combine(wide, constant(op, wide, number)).to(x.dtype());
}

}  // namespace

Tensor operator+(const Tensor& a, const Tensor& b) {
  return pointwise({"add", functor::Add{}, unchanged, unchanged}, {a, b});
}

Tensor operator-(const Tensor& a, const Tensor& b) {
  if (is_boolean(a) && is_boolean(b)) fail("sub: both operands are boolean; use != instead");
  return pointwise({"sub", functor::Sub{}, unchanged, negated}, {a, b});
}

Tensor operator-(const Tensor& a) {
  if (is_boolean(a)) fail("neg: the operand is boolean; use logical_not() instead");
  return pointwise({"neg", functor::Neg{}, negated}, {a});
}

Tensor operator*(const Tensor& a, const Tensor& b) {
  constexpr Partial by_a{reads_b, [](const At& at) { return at.grad * at.b; }};
  constexpr Partial by_b{reads_a, [](const At& at) { return at.grad * at.a; }};
  return pointwise({"mul", functor::Mul{}, by_a, by_b}, {a, b});
}

Tensor operator/(const Tensor& a, const Tensor& b) {
  constexpr Partial by_a{reads_b, [](const At& at) { return at.grad / at.b; }};
  constexpr Partial by_b{reads_a | reads_b,
                         [](const At& at) { return -at.grad * (at.a / at.b / at.b); }};
  return pointwise({"div", functor::Div{}, by_a, by_b}, {a, b});
}

Tensor pow(const Tensor& base, const Tensor& exponent) {
  // At 0^0 and 0^b the plain formulas multiply zero by infinity, so they are steered round it.
  constexpr Partial by_base{reads_a | reads_b, [](const At& at) {
                              const Tensor is_constant = logical_and(at.a == 0, at.b == 0);
                              const Tensor lowered = at.b.to(at.grad.dtype()) - 1;
                              return at.grad * at.b *
                                     pow(at.a, masked_fill(lowered, is_constant, 0));
                            }};
  constexpr Partial by_exponent{reads_a | reads_result, [](const At& at) {
                                  return at.grad * at.result *
                                         log(masked_fill(at.a, at.a == 0, 1).to(at.result.dtype()));
                                }};
  return pointwise({"pow", functor::Pow{}, by_base, by_exponent}, {base, exponent});
}

Tensor Tensor::pow(double exponent) const {
  require_defined("pow", *this);
  if (!is_floating(dtype())) {
    // An integer stays one under any power that keeps it whole.
    const Tensor power = exponent < 0 ? constant("pow", *this, exponent)
                                      : constant_kept_whole("pow", *this, exponent);
    return lockstep::pow(*this, power);
  }
  // The powers that derivatives meet most are much faster as products.
  if (exponent == 1) return clone();
  if (exponent == 2) return *this * *this;
  if (exponent == 3) return *this * *this * *this;
  return lockstep::pow(*this, constant("pow", *this, exponent));
}

Tensor lerp(const Tensor& start, const Tensor& end, double weight) {
  constexpr Partial by_start{reads_c, [](const At& at) { return at.grad * (1 - at.c); }};
  constexpr Partial by_end{reads_c, [](const At& at) { return at.grad * at.c; }};
  return pointwise({"lerp", functor::Lerp{}, by_start, by_end},
                   {start, end, constant("lerp", start, weight)});
}

Tensor operator+(const Tensor& a, Number b) { return with_number("add", a, b, std::plus()); }
Tensor operator-(const Tensor& a, Number b) { return with_number("sub", a, b, std::minus()); }
Tensor operator*(const Tensor& a, Number b) { return with_number("mul", a, b, std::multiplies()); }
Tensor operator/(const Tensor& a, Number b) { return with_number("div", a, b, std::divides()); }
Tensor operator+(Number a, const Tensor& b) { return b + a; }
Tensor operator*(Number a, const Tensor& b) { return b * a; }

Tensor operator-(Number a, const Tensor& b) {
  return with_number("sub", b, a, [](const Tensor& x, const Tensor& number) { return number - x; });
}

Tensor operator/(Number a, const Tensor& b) {
  return with_number("div", b, a, [](const Tensor& x, const Tensor& number) { return number / x; });
}

}  // namespace lockstep
