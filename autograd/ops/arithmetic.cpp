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

/// Two booleans cannot be subtracted, so `true` counts as 1 there.
Number subtractable(Number number) { return number.is_boolean ? number.integer : number; }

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
  // The plain formulas multiply zero by infinity at a^0 where 1 / a overflows, and at 0^b, so they
  // are steered round those points.
  constexpr Partial by_base{
      reads_a | reads_b, [](const At& at) {
        const Tensor is_constant = logical_and(logical_not(isfinite(1 / at.a)), at.b == 0);
        const Tensor lowered = at.b.to(at.grad.dtype()) - 1;
        return at.grad * at.b * pow(at.a, masked_fill(lowered, is_constant, 0));
      }};
  constexpr Partial by_exponent{
      reads_a | reads_result, [](const At& at) {
        const Tensor is_flat = logical_and(at.a == 0, isfinite(at.result));
        return at.grad * at.result * log(masked_fill(at.a, is_flat, 1).to(at.result.dtype()));
      }};
  return pointwise({"pow", functor::Pow{}, by_base, by_exponent}, {base, exponent});
}

Tensor Tensor::pow(Number exponent) const {
  require_defined("pow", *this);
  const auto power = [](const Tensor& a, const Tensor& b) { return lockstep::pow(a, b); };
  if (!is_floating(dtype())) {
    // An integer stays one under an integer power, unless that gives a fraction.
    return with_number("pow", *this, exponent.real < 0 ? exponent.real : exponent, power);
  }
  if (exponent.real == 0) {
    // With 1 in place of each base, no derivative of any order multiplies zero by infinity or NaN.
    const Tensor everywhere = ones({}, {Dtype::boolean, device()});
    return with_number("pow", masked_fill(*this, everywhere, 1), exponent, power);
  }
  // The powers that derivatives meet most are much faster as products.
  if (exponent.real == 1) return clone();
  if (exponent.real == 2) return *this * *this;
  if (exponent.real == 3) return *this * *this * *this;
  return with_number("pow", *this, exponent, power);
}

Tensor lerp(const Tensor& start, const Tensor& end, double weight) {
  constexpr Partial by_start{reads_c, [](const At& at) { return at.grad * (1 - at.c); }};
  constexpr Partial by_end{reads_c, [](const At& at) { return at.grad * at.c; }};
  require_defined("lerp", start);
  require_defined("lerp", end);
  // The weight keeps the precision of the arithmetic, whatever that of `start` is.
  const Dtype ends = promote(start.dtype(), end.dtype());
  const Dtype precision = ends == Dtype::float64 ? ends : Dtype::float32;
  const Tensor result = pointwise({"lerp", functor::Lerp{}, by_start, by_end},
                                  {start, end, full({}, weight, {precision, start.device()})});
  return result.dim() == 0 && is_floating(ends) ? result.to(ends) : result;
}

Tensor operator+(const Tensor& a, Number b) { return with_number("add", a, b, std::plus()); }
Tensor operator-(const Tensor& a, Number b) {
  return with_number("sub", a, subtractable(b), std::minus());
}
Tensor operator*(const Tensor& a, Number b) { return with_number("mul", a, b, std::multiplies()); }
Tensor operator/(const Tensor& a, Number b) { return with_number("div", a, b, std::divides()); }
Tensor operator+(Number a, const Tensor& b) { return b + a; }
Tensor operator*(Number a, const Tensor& b) { return b * a; }

Tensor operator-(Number a, const Tensor& b) {
  return with_number("sub", b, subtractable(a),
                     [](const Tensor& x, const Tensor& number) { return number - x; });
}

Tensor operator/(Number a, const Tensor& b) {
  return with_number("div", b, a, [](const Tensor& x, const Tensor& number) { return number / x; });
}

}  // namespace lockstep
