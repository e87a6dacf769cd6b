// Element-wise arithmetic, written once for every device. A new functor also joins `All` below.
//
// The float forms of exp, tanh and the normal distribution are polynomials, so that loops over them
// vectorise. Each is within a few units in the last place. double, which is there for accuracy,
// uses the standard library.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include <lockstep/array/core/host_device.h>

namespace lockstep::detail::math {

ANY_DEVICE inline double exp(double x) { return std::exp(x); }
ANY_DEVICE inline double exp_to_zero(double x) { return std::exp(x); }
ANY_DEVICE inline double tanh(double x) { return std::tanh(x); }
ANY_DEVICE inline double normal_cdf(double x) { return 0.5 * std::erfc(-x / std::numbers::sqrt2); }

ANY_DEVICE inline float power_of_two(std::int32_t exponent) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(exponent + 127) << 23);
}

/// exp(x) is significand 2^exponent.
struct ExpParts {
  float significand;
  std::int32_t exponent;
};

/// Below this, results are 0 rather than subnormal, since those slow all that follows.
constexpr float exp_underflow = -87.3365F;

ANY_DEVICE inline ExpParts exp_parts(float x) {
  constexpr float ln2_head = 0.693359375F;  // Exact when multiplied by a small integer.
  constexpr auto ln2_tail = static_cast<float>(std::numbers::ln2 - ln2_head);
  constexpr float rounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.

  // exp(x) = 2^n exp(r), where |r| <= ln(2) / 2 is small enough for Taylor's series.
  const float shifted = x * std::numbers::log2e_v<float> + rounder;
  const float n = shifted - rounder;
  const float r = x - n * ln2_head - n * ln2_tail;
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = series * r + term;
  }
  return {series, static_cast<std::int32_t>(std::bit_cast<std::uint32_t>(shifted) -
                                            std::bit_cast<std::uint32_t>(rounder))};
}

ANY_DEVICE inline float exp(float x) {
  constexpr float overflow = 89.0F;
  const ExpParts parts = exp_parts(x < exp_underflow ? 0.0F : (x > overflow ? overflow : x));
  const std::int32_t half = parts.exponent >> 1;  // 2^128 is no float.
  const float result = parts.significand * power_of_two(half) * power_of_two(parts.exponent - half);
  return x < exp_underflow ? 0.0F : result;
}

/// The same in fewer steps, for an x that is at most 0, or NaN.
ANY_DEVICE inline float exp_to_zero(float x) {
  const ExpParts parts = exp_parts(x < exp_underflow ? 0.0F : x);
  const float result = parts.significand * power_of_two(parts.exponent);
  return x < exp_underflow ? 0.0F : result;
}

ANY_DEVICE inline float tanh(float x) {
  const float square = x * x;
  float series = -1382.0F / 155925;
  for (const float term : {62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F}) {
    series = series * square + term;
  }
  // The closed form cancels near zero, where Taylor's series is at its best.
  const float far = 1 - 2 / (exp(2 * std::fabs(x)) + 1);
  return square < 0.1F ? x * series : std::copysign(far, x);
}

/// Formula 26.2.17 of Abramowitz and Stegun. Its error is absolute: below 1e-7, plus rounding.
ANY_DEVICE inline float normal_cdf(float x) {
  const float t = 1 / (1 + 0.2316419F * std::fabs(x));
  float series = 1.330274429F;
  for (const float term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    series = series * t + term;
  }
  const float tail = 0.3989422804F * exp_to_zero(-0.5F * x * x) * series * t;
  return x < 0 ? tail : 1 - tail;
}

template <class T>
ANY_DEVICE T normal_density(T x) {
  return T(std::numbers::inv_sqrtpi / std::numbers::sqrt2) * exp_to_zero(T(-0.5) * x * x);
}

template <class T>
ANY_DEVICE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

}  // namespace lockstep::detail::math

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
struct Expm1 : Real<1> { ANY_DEVICE static auto of(auto x) { return std::expm1(x); } };
struct Log   : Real<1> { ANY_DEVICE static auto of(auto x) { return std::log(x); } };
struct Log1p : Real<1> { ANY_DEVICE static auto of(auto x) { return std::log1p(x); } };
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
struct Atanh : Real<1> { ANY_DEVICE static auto of(auto x) { return std::atanh(x); } };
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

/// The remainder with the sign of `a`, as in C. An integer division by 0 or -1 could trap.
struct Fmod : Takes<2> {
  ANY_DEVICE static auto of(std::floating_point auto a, auto b) { return std::fmod(a, b); }
  ANY_DEVICE static std::int64_t of(std::int64_t a, std::int64_t b) {
    return b == 0 || b == -1 ? 0 : a % b;
  }
};

/// The remainder with the sign of `b`, as in Python.
struct Remainder : Takes<2> {
  ANY_DEVICE static auto of(auto a, auto b) {
    const auto rest = Fmod::of(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }
};

/// Python's a // b. Rounding a / b could carry it past a whole number, so the remainder goes first.
struct FloorDivide : Takes<2> {
  template <class T>
  ANY_DEVICE static T of(T a, T b) {
    const T rest = Fmod::of(a, b);
    const T borrow = rest != 0 && (rest < 0) != (b < 0) ? 1 : 0;
    if constexpr (std::is_integral_v<T>) {
      return b == 0 || b == -1 ? a * b : a / b - borrow;
    } else {
      if (b == 0) return a / b;
      const T quotient = std::nearbyint((a - rest) / b - borrow);
      return quotient == 0 ? std::copysign(quotient, a / b) : quotient;
    }
  }
};

struct LogAddExp : Real<2> {
  template <class T>
  ANY_DEVICE static T of(T a, T b) {
    const T gap = a == b ? 0 : std::abs(a - b);  // Equal infinities have no difference.
    return Maximum::of(a, b) + std::log1p(std::exp(-gap));
  }
};

struct XLogY : Real<2> {
  ANY_DEVICE static auto of(auto x, auto y) { return x == 0 && !is_nan(y) ? 0 : x * std::log(y); }
};

struct Clamp : Takes<3> {
  ANY_DEVICE static auto of(auto x, auto low, auto high) {
    return Minimum::of(Maximum::of(x, low), high);
  }
};

struct Lerp : Real<3> {
  /// The two forms make it exact at weights of 0 and 1.
  ANY_DEVICE static auto of(auto from, auto to, auto weight) {
    return 2 * weight < 1 ? from + weight * (to - from) : to - (1 - weight) * (to - from);
  }
};

struct Softplus : Real<1> {
  ANY_DEVICE static auto of(auto x) { return Relu::of(x) + std::log1p(math::exp(-std::abs(x))); }
};

struct GeluGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto x) {
    return grad * (math::normal_cdf(x) + x * math::normal_density(x));
  }
};

struct TanhGrad : Real<2> {
  ANY_DEVICE static auto of(auto grad, auto y) { return grad * (1 - y * y); }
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
  static constexpr std::size_t index_of() {
    static_assert((std::is_same_v<Member, Members> || ...), "list the functor in functor::All");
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
         Remainder, FloorDivide, LogAddExp, XLogY>;

}  // namespace functor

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
