#include <lockstep/autograd/ops/pointwise.h>

namespace lockstep {

using namespace detail;
using args::Number;

namespace {

Tensor test(const char* op, Functor predicate, const Tensor& a, const Tensor& b = {}) {
  return Tensor(map(op, predicate, a, b));
}

Tensor zero_unless(const Tensor& condition, const Tensor& grad) {
  return where(condition, grad, constant("where", grad, 0));
}

/// The gradient for an operand of maximum() or minimum(). Equal operands share it.
Tensor share_if_chosen(const Tensor& lost, const At& at) {
  return masked_fill(where(at.a == at.b, at.grad / 2, at.grad), lost, 0);
}

constexpr unsigned reads_both = reads_a | reads_b;
constexpr Partial unless_a_is_less{reads_both,
                                   [](const At& at) { return share_if_chosen(at.a < at.b, at); }};
constexpr Partial unless_b_is_less{reads_both,
                                   [](const At& at) { return share_if_chosen(at.b < at.a, at); }};

}  // namespace

Tensor operator==(const Tensor& a, const Tensor& b) { return test("eq", functor::Equal{}, a, b); }
Tensor operator!=(const Tensor& a, const Tensor& b) {
  return test("ne", functor::NotEqual{}, a, b);
}
Tensor operator<(const Tensor& a, const Tensor& b) { return test("lt", functor::Less{}, a, b); }
Tensor operator>(const Tensor& a, const Tensor& b) { return test("gt", functor::Less{}, b, a); }
Tensor operator<=(const Tensor& a, const Tensor& b) {
  return test("le", functor::LessEqual{}, a, b);
}
Tensor operator>=(const Tensor& a, const Tensor& b) {
  return test("ge", functor::LessEqual{}, b, a);
}

Tensor operator==(const Tensor& a, Number b) { return a == constant("eq", a, b); }
Tensor operator!=(const Tensor& a, Number b) { return a != constant("ne", a, b); }
Tensor operator<(const Tensor& a, Number b) { return a < constant("lt", a, b); }
Tensor operator>(const Tensor& a, Number b) { return a > constant("gt", a, b); }
Tensor operator<=(const Tensor& a, Number b) { return a <= constant("le", a, b); }
Tensor operator>=(const Tensor& a, Number b) { return a >= constant("ge", a, b); }

Tensor logical_and(const Tensor& a, const Tensor& b) {
  return test("logical_and", functor::And{}, a, b);
}
Tensor logical_or(const Tensor& a, const Tensor& b) {
  return test("logical_or", functor::Or{}, a, b);
}
Tensor logical_not(const Tensor& a) { return a == 0; }
Tensor isnan(const Tensor& a) { return test("isnan", functor::NotEqual{}, a, a); }
Tensor isfinite(const Tensor& a) { return test("isfinite", functor::IsFinite{}, a); }

Tensor where(const Tensor& condition, const Tensor& if_true, const Tensor& if_false) {
  require_defined("where", condition);
  if (condition.dtype() != Dtype::boolean) {
    fail("where: the condition must be boolean, not {}", condition.dtype());
  }
  constexpr Partial by_true{reads_a, [](const At& at) { return zero_unless(at.a, at.grad); }};
  constexpr Partial by_false{reads_a, [](const At& at) { return masked_fill(at.grad, at.a, 0); }};
  return pointwise({"where", functor::Where{}, {}, by_true, by_false},
                   {condition, if_true, if_false});
}

Tensor masked_fill(const Tensor& input, const Tensor& mask, Number value) {
  const Tensor filler = fill_value("masked_fill", input, value);
  require_defined("masked_fill", mask);
  if (mask.dtype() != Dtype::boolean) {
    fail("masked_fill: the mask must be boolean, not {}", mask.dtype());
  }
  broadcast_shapes("masked_fill", input.shape(), mask.shape());
  return where(mask, filler, input);
}

Tensor maximum(const Tensor& a, const Tensor& b) {
  return pointwise({"maximum", functor::Maximum{}, unless_a_is_less, unless_b_is_less}, {a, b});
}

Tensor minimum(const Tensor& a, const Tensor& b) {
  return pointwise({"minimum", functor::Minimum{}, unless_b_is_less, unless_a_is_less}, {a, b});
}

Tensor clamp(const Tensor& input, Number low, Number high) {
  constexpr Partial by_input{reads_a | reads_b | reads_c, [](const At& at) {
                               return zero_unless(logical_and(at.a >= at.b, at.a <= at.c), at.grad);
                             }};
  return pointwise({"clamp", functor::Clamp{}, by_input},
                   {input, constant("clamp", input, low), constant("clamp", input, high)});
}

}  // namespace lockstep
