// Comparisons, and the element-wise ops that choose among their operands.
#include <limits>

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

double largest_finite(Dtype floating) {
  if (floating == Dtype::float16) return 65504;
  if (floating == Dtype::bfloat16) return 0x1.fep127;
  return floating == Dtype::float32 ? std::numeric_limits<float>::max()
                                    : std::numeric_limits<double>::max();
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

Tensor isinf(const args::Operand& a) { return logical_not(logical_or(isfinite(a), isnan(a))); }

Tensor logical_xor(const args::Operand& a, const Tensor& b) { return (a != 0) != (b != 0); }

Tensor isclose(const args::Operand& a, const Tensor& b, IsCloseOptions options) {
  require_same_dtype("isclose", a, b);
  if (!(options.rtol >= 0 && options.atol >= 0)) {
    fail("isclose: rtol {} and atol {} must not be negative", options.rtol, options.atol);
  }
  const NoGrad unrecorded;
  const Dtype real = is_floating(a.dtype()) ? a.dtype() : Dtype::float64;
  const Tensor distance = abs(a.to(real) - b.to(real));
  const Tensor is_near = distance <= options.atol + options.rtol * abs(b.to(real));
  const Tensor close = logical_or(a == b, logical_and(isfinite(distance), is_near));
  return options.equal_nan ? logical_or(close, logical_and(isnan(a), isnan(b))) : close;
}

bool allclose(const args::Operand& a, const Tensor& b, IsCloseOptions options) {
  return isclose(a, b, options).all().item<bool>();
}

bool equal(const args::Operand& a, const Tensor& b) {
  return a.shape() == b.shape() && (a == b).all().item<bool>();
}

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

Tensor where(const args::Operand& condition, const Tensor& if_true, Number if_false) {
  const Tensor& mask = condition;
  return where(mask, if_true, constant("where", if_true, if_false));
}

Tensor where(const args::Operand& condition, Number if_true, const Tensor& if_false) {
  const Tensor& mask = condition;
  return where(mask, constant("where", if_false, if_true), if_false);
}

Tensor where(const args::Operand& condition, Number if_true, Number if_false) {
  const Dtype whole = if_true.is_boolean ? Dtype::boolean : Dtype::int64;
  const Dtype dtype = if_true.is_integer ? whole : Dtype::float32;
  return where(condition, full({}, if_true, {dtype, condition.device()}), if_false);
}

Tensor masked_fill(const Tensor& input, const Tensor& mask, Number value) {
  const Tensor filler = fill_value("masked_fill", input, value);
  require_mask("masked_fill", mask);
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
  constexpr Partial by_input{
      reads_a | reads_b | reads_c, [](const At& at) {
        return zero_unless(Tensor(map("clamp", functor::IsWithin{}, at.a, at.b, at.c)), at.grad);
      }};
  return pointwise({"clamp", functor::Clamp{}, by_input},
                   {input, constant("clamp", input, low), constant("clamp", input, high)});
}

Tensor clamp_min(const args::Operand& input, Number low) {
  constexpr Partial by_input{reads_both,
                             [](const At& at) { return zero_unless(at.a >= at.b, at.grad); }};
  return pointwise({"clamp_min", functor::Maximum{}, by_input},
                   {input, constant("clamp_min", input, low)});
}

Tensor clamp_max(const args::Operand& input, Number high) {
  constexpr Partial by_input{reads_both,
                             [](const At& at) { return zero_unless(at.a <= at.b, at.grad); }};
  return pointwise({"clamp_max", functor::Minimum{}, by_input},
                   {input, constant("clamp_max", input, high)});
}

Tensor nan_to_num(const args::Operand& input, NanToNumOptions options) {
  require_defined("nan_to_num", input);
  if (!is_floating(input.dtype())) return input.clone();
  const double most = largest_finite(input.dtype());
  const Tensor infinite = isinf(input);
  Tensor result = masked_fill(input, isnan(input), options.nan);
  result = masked_fill(result, logical_and(infinite, input > 0), options.posinf.value_or(most));
  return masked_fill(result, logical_and(infinite, input < 0), options.neginf.value_or(-most));
}

}  // namespace lockstep
