// The node behind every element-wise op, and arithmetic on several operands.
#include <lockstep/autograd/engine/engine.h>
#include <lockstep/autograd/ops/pointwise.h>

namespace lockstep::detail {
namespace {

constexpr std::array partials{&Rule::by_a, &Rule::by_b, &Rule::by_c};
/// In the order of the bits of Reads.
constexpr std::array readable{&At::a, &At::b, &At::c, &At::result};

class Pointwise final : public Builtin {
 public:
  explicit Pointwise(const Rule& rule) : Builtin(rule.op), rule_(rule) {}

  Tensors forward(const Tensors& inputs) override {
    At at;
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      require_defined(op(), inputs[input]);
      at.*readable[input] = inputs[input];
      if (needs_input_grad(input)) kept_ |= (rule_.*partials[input]).reads;
    }
    at.result = Tensor(map(op(), rule_.functor, at.a, at.b, at.c));

    Tensors kept;
    for (std::size_t bit = 0; bit < readable.size(); ++bit) {
      if (keeps(bit)) kept.push_back(at.*readable[bit]);
    }
    save_for_backward(std::move(kept));
    return {at.result};
  }

  Tensors backward(const Tensors& grads) override {
    At at{.grad = grads[0]};
    const Tensors kept = saved_tensors();
    for (std::size_t bit = 0, next = 0; bit < readable.size(); ++bit) {
      if (keeps(bit)) at.*readable[bit] = kept[next++];
    }
    Tensors results(rule_.functor.arity);
    for (std::size_t input = 0; input < results.size(); ++input) {
      if (!needs_input_grad(input)) continue;
      at.may_overwrite_grad = may_overwrite(grads[0]) && is_last_reader(input, results);
      results[input] = (rule_.*partials[input]).times_grad(at).to(input_spec(input).dtype);
      // A scalar on "cpu" may have been combined with tensors on another device.
      const Device home = input_spec(input).device;
      if (results[input].device() != home) results[input] = results[input].sum().to(home);
    }
    return results;
  }

 private:
  /// Whether no later input needs the incoming gradient.
  bool is_last_reader(std::size_t input, const Tensors& results) const {
    for (std::size_t later = input + 1; later < results.size(); ++later) {
      if (needs_input_grad(later)) return false;
    }
    return true;
  }
  bool keeps(std::size_t bit) const { return (kept_ >> bit & 1) != 0; }

  Rule rule_;
  unsigned kept_ = nothing;
};

}  // namespace

Tensor pointwise(const Rule& rule, const Tensors& operands) {
  return apply<Pointwise>(operands, rule)[0];
}

Tensor fused_slope(Functor functor, const At& at, const Tensor& x, const Tensor& parameter) {
  if (!at.may_overwrite_grad) return Tensor(map("backward", functor, at.grad, x, parameter));
  map_into("backward", at.grad, functor, at.grad, x, parameter);
  return at.grad;
}

}  // namespace lockstep::detail

namespace lockstep {

using namespace detail;
using args::Number;

namespace {

constexpr Partial unchanged{nothing, [](const At& at) { return at.grad; }};
constexpr Partial negated{nothing, [](const At& at) { return -at.grad; }};

Tensor times(const At& at, const Tensor& factor) {
  return at.may_overwrite_grad ? fused_slope(functor::Mul{}, at, factor) : at.grad * factor;
}

bool is_boolean(const Tensor& x) { return x.defined() && x.dtype() == Dtype::boolean; }

/// Combined with a scalar tensor, a number would take its dtype. 16 bits may not hold the number,
/// so that case is computed in float32.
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
  constexpr Partial by_a{reads_b, [](const At& at) { return times(at, at.b); }};
  constexpr Partial by_b{reads_a, [](const At& at) { return times(at, at.a); }};
  return pointwise({"mul", functor::Mul{}, by_a, by_b}, {a, b});
}

Tensor operator/(const Tensor& a, const Tensor& b) {
  constexpr Partial by_a{reads_b, [](const At& at) { return at.grad / at.b; }};
  constexpr Partial by_b{reads_a | reads_b, [](const At& at) {
                           // In 16 bits each step rounds, as in PyTorch.
                           if (is_grad_enabled() || size_of(at.grad.dtype()) == 2)
                             return -at.grad * (at.a / at.b / at.b);
                           return fused_slope(functor::DivisorGrad{}, at, at.a, at.b);
                         }};
  return pointwise({"div", functor::Div{}, by_a, by_b}, {a, b});
}

Tensor pow(const Tensor& base, const Tensor& exponent) {
  // The plain formulas multiply zero by infinity at a^0 where 1 / a overflows, and at 0^b, so those
  // points are masked out.
  constexpr Partial by_base{
      reads_a | reads_b, [](const At& at) {
        if (!is_grad_enabled()) return fused_slope(functor::PowGrad{}, at, at.a, at.b);
        const Tensor is_constant = logical_and(logical_not(isfinite(1 / at.a)), at.b == 0);
        const Tensor lowered = at.b.to(at.grad.dtype()) - 1;
        return at.grad * at.b * pow(at.a, masked_fill(lowered, is_constant, 0));
      }};
  constexpr Partial by_exponent{
      reads_a | reads_result, [](const At& at) {
        const Tensor is_flat = logical_and(at.a == 0, isfinite(at.result));
        return trilinear<functor::MulThree>(
            at.grad, at.result, log(masked_fill(at.a, is_flat, 1).to(at.result.dtype())));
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
  if (exponent.real == 2) {
    // The second operand only repeats the first, which takes the whole derivative.
    constexpr Partial slope{reads_a, [](const At& at) {
                              return trilinear<functor::MulThree>(at.grad, at.a,
                                                                  constant("pow", at.a, 2));
                            }};
    return pointwise({"pow", functor::Mul{}, slope}, {*this, detach()});
  }
  if (exponent.real == 3) return trilinear<functor::MulThree>(*this, *this, *this);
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
  const Tensor result =
      pointwise({"lerp", functor::Lerp{}, by_start, by_end},
                {start, end, full({}, weight, {precision, device_of_numbers(start.device())})});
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

namespace {

/// An integer has no value that could stand for the result of a division by zero.
Tensor divide_whole(const Rule& rule, const Tensor& a, const Tensor& b) {
  const Tensor result = pointwise(rule, {a, b});
  if (!is_floating(result.dtype()) && result.numel() > 0 && (b == 0).any().item<bool>()) {
    fail("{}: an integer is divided by zero", rule.op);
  }
  return result;
}

/// An angle has no derivative at the origin, where PyTorch gives 0.
Tensor per_squared_radius(const At& at) {
  const Tensor squares = at.a * at.a + at.b * at.b;
  return at.grad / masked_fill(squares, squares == 0, 1);
}

}  // namespace

Tensor remainder(const args::Operand& a, const Tensor& b) {
  constexpr Partial by_b{reads_a | reads_b,
                         [](const At& at) { return -at.grad * floor_divide(at.a, at.b); }};
  return divide_whole({"remainder", functor::Remainder{}, unchanged, by_b}, a, b);
}

Tensor fmod(const args::Operand& a, const Tensor& b) {
  constexpr Partial by_b{reads_a | reads_b,
                         [](const At& at) { return -at.grad * trunc(at.a / at.b); }};
  return divide_whole({"fmod", functor::Fmod{}, unchanged, by_b}, a, b);
}

Tensor floor_divide(const args::Operand& a, const Tensor& b) {
  return divide_whole(
      {"floor_divide", functor::FloorDivide{}, piecewise_constant, piecewise_constant}, a, b);
}

Tensor remainder(const args::Operand& a, Number b) {
  return with_number("remainder", a, b,
                     [](const Tensor& x, const Tensor& y) { return remainder(x, y); });
}

Tensor fmod(const args::Operand& a, Number b) {
  return with_number("fmod", a, b, [](const Tensor& x, const Tensor& y) { return fmod(x, y); });
}

Tensor floor_divide(const args::Operand& a, Number b) {
  return with_number("floor_divide", a, b,
                     [](const Tensor& x, const Tensor& y) { return floor_divide(x, y); });
}

Tensor atan2(const args::Operand& y, const Tensor& x) {
  constexpr Partial by_y{reads_a | reads_b,
                         [](const At& at) { return per_squared_radius(at) * at.b; }};
  constexpr Partial by_x{reads_a | reads_b,
                         [](const At& at) { return per_squared_radius(at) * -at.a; }};
  return pointwise({"atan2", functor::Atan2{}, by_y, by_x}, {y, x});
}

Tensor hypot(const args::Operand& a, const Tensor& b) {
  constexpr Partial by_a{reads_a | reads_result,
                         [](const At& at) { return at.grad * at.a / at.result; }};
  constexpr Partial by_b{reads_b | reads_result,
                         [](const At& at) { return at.grad * at.b / at.result; }};
  return pointwise({"hypot", functor::Hypot{}, by_a, by_b}, {a, b});
}

Tensor logaddexp(const args::Operand& a, const Tensor& b) {
  constexpr Partial by_a{reads_a | reads_b,
                         [](const At& at) { return at.grad * sigmoid(at.a - at.b); }};
  constexpr Partial by_b{reads_a | reads_b,
                         [](const At& at) { return at.grad * sigmoid(at.b - at.a); }};
  return pointwise({"logaddexp", functor::LogAddExp{}, by_a, by_b}, {a, b});
}

Tensor xlogy(const args::Operand& x, const Tensor& y) {
  constexpr Partial by_x{reads_a | reads_b, [](const At& at) {
                           return masked_fill(xlogy(at.grad, at.b),
                                              logical_and(at.a == 0, at.b <= 0), 0);
                         }};
  constexpr Partial by_y{reads_a | reads_b, [](const At& at) { return at.grad * at.a / at.b; }};
  return pointwise({"xlogy", functor::XLogY{}, by_x, by_y}, {x, y});
}

}  // namespace lockstep
