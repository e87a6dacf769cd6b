// Element-wise arithmetic, written once for every device. A new functor also joins `All` below.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include <lockstep/array/backend/elementary.h>
#include <lockstep/array/core/host_device.h>

namespace lockstep::detail {

/// What a functor does with dtypes.
enum class Domain {
  numbers,    ///< Integers stay integers.
  reals,      ///< Integers become float32.
  predicate,  ///< The result is boolean.
};

namespace functor {

template <int operands, Domain kind = Domain::numbers>
struct Takes {
  static constexpr int arity = operands;
  static constexpr Domain domain = kind;
};
template <int operands>
using Real = Takes<operands, Domain::reals>;
template <int operands>
using Predicate = Takes<operands, Domain::predicate>;

/// std::isnan, but also for integers, and with no call that would keep a loop from vectorising.
constexpr bool is_nan(auto x) { return x != x; }  // NOLINT(misc-redundant-expression)

// clang-format off
struct Add : Takes<2> { ANY_DEVICE static auto of(auto a, auto b) { return a + b; } };
struct Sub : Takes<2> { ANY_DEVICE static auto of(auto a, auto b) { return a - b; } };
struct Mul : Takes<2> { ANY_DEVICE static auto of(auto a, auto b) { return a * b; } };
struct Div : Real<2>  { ANY_DEVICE static auto of(auto a, auto b) { return a / b; } };

struct Equal     : Predicate<2> { ANY_DEVICE static bool of(auto a, auto b) { return a == b; } };
struct NotEqual  : Predicate<2> { ANY_DEVICE static bool of(auto a, auto b) { return a != b; } };
struct Less      : Predicate<2> { ANY_DEVICE static bool of(auto a, auto b) { return a < b; } };
struct LessEqual : Predicate<2> { ANY_DEVICE static bool of(auto a, auto b) { return a <= b; } };
struct IsFinite  : Predicate<1> { ANY_DEVICE static bool of(auto x) { return !is_nan(x * 0); } };

struct Neg   : Takes<1> { ANY_DEVICE static auto of(auto x) { return -x; } };
struct Abs   : Takes<1> { ANY_DEVICE static auto of(auto x) { return std::abs(x); } };
struct Sign  : Takes<1> { ANY_DEVICE static int of(auto x) { return int{x > 0} - int{x < 0}; } };
struct Floor : Real<1> { ANY_DEVICE static auto of(auto x) { return std::floor(x); } };
struct Ceil  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::ceil(x); } };
struct Round : Real<1> { ANY_DEVICE static auto of(auto x) { return std::nearbyint(x); } };
struct Sqrt  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::sqrt(x); } };
struct Rsqrt : Real<1> { ANY_DEVICE static auto of(auto x) { return 1 / std::sqrt(x); } };
struct Exp   : Real<1> { ANY_DEVICE static auto of(auto x) { return math::exp(x); } };
struct Expm1 : Real<1> { ANY_DEVICE static auto of(auto x) { return math::expm1(x); } };
struct Log   : Real<1> { ANY_DEVICE static auto of(auto x) { return math::log(x); } };
struct Log1p : Real<1> { ANY_DEVICE static auto of(auto x) { return math::log1p(x); } };
struct Sin   : Real<1> { ANY_DEVICE static auto of(auto x) { return std::sin(x); } };
struct Cos   : Real<1> { ANY_DEVICE static auto of(auto x) { return std::cos(x); } };
struct Tan   : Real<1> { ANY_DEVICE static auto of(auto x) { return std::tan(x); } };
struct Atan  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::atan(x); } };
struct Erf   : Real<1> { ANY_DEVICE static auto of(auto x) { return std::erf(x); } };
struct Erfc  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::erfc(x); } };
struct Trunc : Real<1> { ANY_DEVICE static auto of(auto x) { return std::trunc(x); } };
struct Exp2  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::exp2(x); } };
struct Log2  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::log2(x); } };
struct Log10 : Real<1> { ANY_DEVICE static auto of(auto x) { return std::log10(x); } };
struct Asin  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::asin(x); } };
struct Acos  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::acos(x); } };
struct Sinh  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::sinh(x); } };
struct Cosh  : Real<1> { ANY_DEVICE static auto of(auto x) { return std::cosh(x); } };
struct Asinh : Real<1> { ANY_DEVICE static auto of(auto x) { return std::asinh(x); } };
struct Acosh : Real<1> { ANY_DEVICE static auto of(auto x) { return std::acosh(x); } };
struct Atanh : Real<1> { ANY_DEVICE static auto of(auto x) { return math::atanh(x); } };
struct Atan2 : Real<2> { ANY_DEVICE static auto of(auto y, auto x) { return std::atan2(y, x); } };
struct Hypot : Real<2> { ANY_DEVICE static auto of(auto a, auto b) { return std::hypot(a, b); } };
struct Tanh  : Real<1> { ANY_DEVICE static auto of(auto x) { return math::tanh(x); } };

struct Sigmoid  : Real<1>  { ANY_DEVICE static auto of(auto x) { return math::sigmoid(x); } };
struct Silu     : Real<1>  { ANY_DEVICE static auto of(auto x) { return x * math::sigmoid(x); } };
struct Relu     : Takes<1> { ANY_DEVICE static auto of(auto x) { return x < 0 ? 0 : x; } };
// clang-format on

struct Maximum : Takes<2> {
  ANY_DEVICE static auto of(auto a, auto b) { return a > b || is_nan(a) ? a : b; }
};

struct Minimum : Takes<2> {
  ANY_DEVICE static auto of(auto a, auto b) { return a < b || is_nan(a) ? a : b; }
};

struct And : Predicate<2> {
  ANY_DEVICE static bool of(auto a, auto b) { return a != 0 && b != 0; }
};

struct Or : Predicate<2> {
  ANY_DEVICE static bool of(auto a, auto b) { return a != 0 || b != 0; }
};

struct Gelu : Real<1> {
  ANY_DEVICE static auto of(auto x) { return x * math::normal_cdf(x); }
};

struct ReluGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto y) { return y <= 0 ? 0 : grad; }
};

struct AddScaled : Takes<3> {
  ANY_DEVICE static auto of(auto a, auto b, auto by) { return a + b * by; }
};

struct MulThree : Takes<3> {
  ANY_DEVICE static auto of(auto a, auto b, auto c) { return a * b * c; }
};

struct IsWithin : Predicate<3> {
  ANY_DEVICE static bool of(auto x, auto low, auto high) {
    return (int{x >= low} & int{x <= high}) != 0;
  }
};

struct IfGreater : Takes<3> {
  ANY_DEVICE static auto of(auto value, auto a, auto b) { return a > b ? value : 0; }
};

struct Where : Takes<3> {
  ANY_DEVICE static auto of(auto is, auto a, auto b) { return is != 0 ? a : b; }
};

struct Pow : Takes<2> {
  ANY_DEVICE static auto of(std::floating_point auto a, auto b) { return std::pow(a, b); }

  /// Exponentiation by squaring, which wraps on overflow. A negative power is truncated, as a
  /// quotient would be.
  ANY_DEVICE static std::int64_t of(std::int64_t base, std::int64_t exponent) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    std::uint64_t result = 1;
    auto square = static_cast<std::uint64_t>(base);
    for (auto bits = static_cast<std::uint64_t>(exponent); bits != 0; bits >>= 1) {
      if ((bits & 1) != 0) result *= square;
      square *= square;
    }
    return static_cast<std::int64_t>(result);
  }
};

struct DivisorGrad : Real<3> {
  ANY_DEVICE static auto of(auto grad, auto a, auto b) { return -grad * (a / b / b); }
};

/// For the base.
struct PowGrad : Real<3> {
  template <class T>
  ANY_DEVICE static T of(T grad, T base, T exponent) {
    return grad * exponent * std::pow(base, exponent == 0 ? 0 : exponent - 1);
  }
};

/// std::fmod() where the quotient is small, in a form that vectorises. Such a quotient is at most 1
/// too high, and leaves an exact remainder.
struct SmallFmod {
  ANY_DEVICE static bool suits(auto a, auto b) { return std::abs(a) < std::abs(b) * (1 << 20); }

  template <class T>
  ANY_DEVICE static T of(T a, T b) {
    const T quotient = std::trunc(std::abs(a / b));
    const T rest = std::fma(-quotient, std::abs(b), std::abs(a));
    return quotient == 0 ? a : std::copysign(rest < 0 ? rest + std::abs(b) : rest, a);
  }
};

/// The remainder with the sign of `a`, as in C. An integer division by 0 or -1 could trap.
struct Fmod : Takes<2> {
  template <class Modulo>
  ANY_DEVICE static auto with(auto a, auto b) {
    return Modulo::of(a, b);
  }

  ANY_DEVICE static auto of(std::floating_point auto a, auto b) { return std::fmod(a, b); }
  ANY_DEVICE static std::int64_t of(std::int64_t a, std::int64_t b) {
    return b == 0 || b == -1 ? 0 : a % b;
  }
};

/// The remainder with the sign of `b`, as in Python.
struct Remainder : Takes<2> {
  template <class Modulo, class T>
  ANY_DEVICE static T with(T a, T b) {
    const T rest = Modulo::of(a, b);
    return (b < 0 ? -rest : rest) < 0 ? rest + b : rest;
  }
  ANY_DEVICE static auto of(auto a, auto b) { return with<Fmod>(a, b); }
};

/// Python's a // b. Rounding a / b could carry it past a whole number, so the remainder goes first.
struct FloorDivide : Takes<2> {
  template <class Modulo, class T>
  ANY_DEVICE static T with(T a, T b) {
    const T rest = Modulo::of(a, b);
    const T borrow = (b < 0 ? -rest : rest) < 0 ? 1 : 0;
    if constexpr (std::is_integral_v<T>) {
      return b == 0 || b == -1 ? a * b : a / b - borrow;
    } else {
      const T quotient = std::nearbyint((a - rest) / b - borrow);
      return b == 0 ? a / b : std::copysign(quotient, a / b);
    }
  }
  ANY_DEVICE static auto of(auto a, auto b) { return with<Fmod>(a, b); }
};

struct LogAddExp : Real<2> {
  template <class T>
  ANY_DEVICE static T of(T a, T b) {
    const T gap = a == b ? 0 : std::abs(a - b);  // Equal infinities have no difference.
    return Maximum::of(a, b) + math::log1p(math::exp_to_zero(-gap));
  }
};

struct XLogY : Real<2> {
  ANY_DEVICE static auto of(auto x, auto y) { return x == 0 && !is_nan(y) ? 0 : x * math::log(y); }
};

struct Clamp : Takes<3> {
  ANY_DEVICE static auto of(auto x, auto low, auto high) {
    // GCC would not vectorise a Minimum of a Maximum.
    const auto raised = x < low ? low : x;
    const auto bounded = raised > high ? high : raised;
    return (int{is_nan(low)} | int{is_nan(high)}) != 0 ? low + high : bounded;
  }
};

struct Lerp : Real<3> {
  /// The two forms make it exact at weights of 0 and 1.
  ANY_DEVICE static auto of(auto from, auto to, auto weight) {
    return 2 * weight < 1 ? from + weight * (to - from) : to - (1 - weight) * (to - from);
  }
};

struct Softplus : Real<1> {
  ANY_DEVICE static auto of(auto x) {
    return Relu::of(x) + math::log1p(math::exp_to_zero(-std::abs(x)));
  }
};

struct SoftplusGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto x) { return grad * math::sigmoid(x); }
};

struct LogSigmoid : Real<1> {
  ANY_DEVICE static auto of(auto x) { return 0 - Softplus::of(-x); }
};

struct LogSigmoidGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto x) { return SoftplusGrad::of(grad, -x); }
};

/// For bounds of 0 and `high`.
struct Relu6Grad : Real<3> {
  ANY_DEVICE static auto of(auto grad, auto x, auto high) {
    return (int{x > 0} & int{x < high}) != 0 ? grad : 0;
  }
};

/// For bounds of -`high` and `high`.
struct HardtanhGrad : Real<3> {
  ANY_DEVICE static auto of(auto grad, auto x, auto high) { return std::abs(x) < high ? grad : 0; }
};

/// 1 where x is its reduction's maximum or minimum, which is NaN if x is, and else 0.
struct IsExtreme : Real<2> {
  ANY_DEVICE static auto of(auto x, auto extreme) {
    return (int{x == extreme} | int{is_nan(x)}) != 0 ? decltype(x){1} : 0;
  }
};

struct LeakyRelu : Real<2> {
  ANY_DEVICE static auto of(auto x, auto slope) { return x > 0 ? x : x * slope; }
};

struct LeakyReluGrad : Real<3> {
  ANY_DEVICE static auto of(auto grad, auto x, auto slope) { return x > 0 ? grad : grad * slope; }
};

struct Elu : Real<2> {
  ANY_DEVICE static auto of(auto x, auto alpha) {
    return x > 0 ? x : alpha * std::copysign(math::expm1_to_64(x), x);
  }
};

struct EluGrad : Real<3> {
  ANY_DEVICE static auto of(auto grad, auto x, auto alpha) {
    return x <= 0 ? grad * alpha * math::exp_to_zero(x) : grad;
  }
};

struct Hardsigmoid : Real<1> {
  template <class T>
  ANY_DEVICE static T of(T x) {
    return Clamp::of(x + 3, T{0}, T{6}) / 6;
  }
};

struct HardsigmoidGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto x) { return std::abs(x) < 3 ? grad / 6 : 0; }
};

struct Hardswish : Real<1> {
  ANY_DEVICE static auto of(auto x) { return x * Hardsigmoid::of(x); }
};

struct HardswishGrad : Real<2> {
  template <class T>
  ANY_DEVICE static T of(T grad, T x) {
    return x <= -3 ? 0 : (x >= 3 ? grad : grad * (x / 3 + T{0.5}));
  }
};

struct Huber : Real<2> {
  ANY_DEVICE static auto of(auto error, auto delta) {
    const auto near = Clamp::of(error, -delta, delta);
    return near * (error - near / 2);
  }
};

struct HuberGrad : Real<3> {
  ANY_DEVICE static auto of(auto grad, auto error, auto delta) {
    return grad * Clamp::of(error, -delta, delta);
  }
};

/// The binary cross-entropy of a logit. A certain prediction that is right costs nothing.
struct LogitEntropy : Real<2> {
  ANY_DEVICE static auto of(auto x, auto target) {
    const auto wrong = x < 0 ? target : 1 - target;
    return (wrong == 0 ? 0 : wrong * std::abs(x)) + math::log1p(math::exp_to_zero(-std::abs(x)));
  }
};

struct LogitEntropyGrad : Real<3> {
  ANY_DEVICE static auto of(auto grad, auto x, auto target) {
    const auto unlikely = math::sigmoid(-std::abs(x));
    return grad * (x < 0 ? unlikely - target : (1 - target) - unlikely);
  }
};

struct GeluGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto x) {
    return grad * (math::normal_cdf(x) + x * math::normal_density(x));
  }
};

struct TanhGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto y) { return grad * (1 - y * y); }
};

/// The derivative of TanhGrad by y, times a gradient.
struct TanhGradGrad : Real<3> {
  ANY_DEVICE static auto of(auto outer, auto grad, auto y) { return -2 * outer * grad * y; }
};

struct SigmoidGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto y) { return grad * y * (1 - y); }
};

struct SiluGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto x) {
    const auto gate = math::sigmoid(x);
    return grad * gate * (1 + x * (1 - gate));
  }
};

/// x (1 + tanh(u)) / 2, which is x sigmoid(2 u), where 2 u = linear x + cubic x^3.
struct GeluTanh : Real<1> {
  static constexpr double linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr double cubic = 0.044715 * linear;

  template <class T>
  ANY_DEVICE static T gate(T x) {
    return math::sigmoid(x * (T(linear) + T(cubic) * x * x));
  }
  ANY_DEVICE static auto of(auto x) { return x * gate(x); }
};

struct GeluTanhGrad : Real<2> {
  template <class T>
  ANY_DEVICE static T of(T grad, T x) {
    const T gate = GeluTanh::gate(x);
    const T slope = T(GeluTanh::linear) + T(3 * GeluTanh::cubic) * x * x;
    return grad * gate * (1 + x * (1 - gate) * slope);
  }
};

template <class... Members>
struct List {
  template <class Member>
  static constexpr bool has = (std::is_same_v<Member, Members> || ...);

  template <class Member>
  static constexpr std::size_t index_of() {
    static_assert(has<Member>, "list the functor in functor::All");
    std::size_t index = 0;
    static_cast<void>(((std::is_same_v<Member, Members> || (++index, false)) || ...));
    return index;
  }
};

using All =
    List<Add, Sub, Mul, Div, Pow, Maximum, Minimum, Equal, NotEqual, Less, LessEqual, And, Or,
         IsFinite, Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Rsqrt, Exp, Expm1, Log, Log1p, Sin,
         Cos, Tan, Atan, Erf, Tanh, Sigmoid, Silu, Gelu, Relu, ReluGrad, AddScaled, Where, Clamp,
         Lerp, Softplus, GeluGrad, GeluTanh, GeluTanhGrad, TanhGrad, SigmoidGrad, SiluGrad, Erfc,
         Trunc, Exp2, Log2, Log10, Asin, Acos, Sinh, Cosh, Asinh, Acosh, Atanh, Atan2, Hypot, Fmod,
         Remainder, FloorDivide, LogAddExp, XLogY, MulThree, IfGreater, IsWithin, PowGrad, Huber,
         HuberGrad, LogitEntropy, LogitEntropyGrad, Hardsigmoid, HardsigmoidGrad, SoftplusGrad,
         LeakyRelu, LeakyReluGrad, Elu, EluGrad, Hardswish, HardswishGrad, TanhGradGrad, LogSigmoid,
         LogSigmoidGrad, Relu6Grad, HardtanhGrad, IsExtreme, DivisorGrad>;

/// Those that call functions of the maths library that may have vector versions.
using WithLibm = List<Pow, PowGrad, Sin, Cos, Tan, Atan, Erf, Erfc, Exp2, Log2, Log10, Asin, Acos,
                      Sinh, Cosh, Asinh, Acosh, Atan2, Hypot>;
using WithLibmInDouble = List<Gelu, GeluGrad>;
/// Those that can compute with<SmallFmod>().
using WithModulo = List<Fmod, Remainder, FloorDivide>;

}  // namespace functor

template <class Chosen, class T>
constexpr bool calls_libm = (std::is_floating_point_v<T> && functor::WithLibm::has<Chosen>) ||
                            (std::is_same_v<T, double> && functor::WithLibmInDouble::has<Chosen>);

/// One of functor::All, chosen at run time.
struct Functor {
  template <class Chosen>
    requires std::is_empty_v<Chosen>
  constexpr Functor(Chosen /*functor*/)
      : index(functor::All::index_of<Chosen>()), arity(Chosen::arity), domain(Chosen::domain) {}

  std::size_t index;
  int arity;
  Domain domain;
};

}  // namespace lockstep::detail
