// The elementary functions that models use most, for float and double.
//
// Each reduces its argument to a short range, and sums Taylor's series there. They have no branches
// and no calls, so loops over them vectorise, and give the same bits for any width of vector. Each
// is within a few units in the last place.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <numbers>
#include <type_traits>

#include <lockstep/array/core/host_device.h>

namespace lockstep::detail::math {

template <class T>
struct Format {
  static constexpr bool is_float = std::is_same_v<T, float>;
  using Bits = std::conditional_t<is_float, std::uint32_t, std::uint64_t>;
  static constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
  static constexpr int bias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr T infinity = std::numeric_limits<T>::infinity();
  static constexpr T not_a_number = std::numeric_limits<T>::quiet_NaN();
  static constexpr T least_normal = std::numeric_limits<T>::min();

  /// Adding it leaves the nearest integer in the low bits.
  static constexpr T rounder = is_float ? 0x1.8p23 : 0x1.8p52;
  /// ln(2) in two parts, of which the first is exact when multiplied by an exponent.
  static constexpr T ln2_head = is_float ? 0.693359375 : 0x1.62e42feep-1;
  static constexpr T ln2_tail = is_float ? std::numbers::ln2 - 0.693359375 : 0x1.a39ef35793c76p-33;
  /// Below this exp() is 0. A float skips the subnormal numbers, since those slow all that follows.
  static constexpr T exp_underflow = is_float ? -87.3365 : -745.2;
  static constexpr T exp_overflow = is_float ? 89 : 710;
};

/// The sum of coefficient(i) x^(i - first), for i from `first` to `last`, by Horner's rule.
template <int first, int last, class Coefficient, class T>
ANY_DEVICE T series(T x) {
  constexpr auto coefficient = static_cast<T>(Coefficient::template of<first>);
  if constexpr (first == last) {
    return coefficient;
  } else {
    return series<first + 1, last, Coefficient>(x) * x + coefficient;
  }
}

template <int n>
inline constexpr double factorial = n * factorial<n - 1>;
template <>
inline constexpr double factorial<0> = 1;

struct ExpCoefficient {
  template <int i>
  static constexpr double of = 1 / factorial<i>;
};

/// The series of 2 atanh(s) / s, in powers of s^2.
struct LogCoefficient {
  template <int i>
  static constexpr double of = 2.0 / (2 * i + 1);
};

/// 2^n, given n + Format::rounder.
template <class T>
ANY_DEVICE T power_of_two(T rounded) {
  using F = Format<T>;
  return std::bit_cast<T>((std::bit_cast<typename F::Bits>(rounded) + F::bias) << F::fraction_bits);
}

/// exp(x) is (1 + rest) 2^n.
template <class T>
struct ExpParts {
  ANY_DEVICE explicit ExpParts(T x) : rounded(x * std::numbers::log2e_v<T> + Format<T>::rounder) {
    const T n = rounded - Format<T>::rounder;
    const T r = x - n * Format<T>::ln2_head - n * Format<T>::ln2_tail;
    rest = series<2, Format<T>::is_float ? 7 : 13, ExpCoefficient>(r) * (r * r) + r;
  }

  T rounded;  ///< n + Format::rounder.
  T rest;
};

template <class T>
ANY_DEVICE T exp(T x) {
  using F = Format<T>;
  const ExpParts parts(x < F::exp_underflow ? T{0}
                                            : (x > F::exp_overflow ? T{F::exp_overflow} : x));
  // 2^n may be out of range where the result is not, so it is applied in two halves.
  const T half = (parts.rounded - F::rounder) * T{0.5} + F::rounder;
  const T result =
      (1 + parts.rest) * power_of_two(half) * power_of_two(parts.rounded - (half - F::rounder));
  return x < F::exp_underflow ? 0 : result;
}

/// The same, in fewer steps for a float, for an x that is at most 0, or NaN.
template <class T>
ANY_DEVICE T exp_to_zero(T x) {
  if constexpr (!Format<T>::is_float) return exp(x);
  const ExpParts parts(x < Format<T>::exp_underflow ? T{0} : x);
  const T result = (1 + parts.rest) * power_of_two(parts.rounded);
  return x < Format<T>::exp_underflow ? 0 : result;
}

/// exp(x) - 1, for an x that is at most 64, or NaN.
template <class T>
ANY_DEVICE T expm1_to_64(T x) {
  const ExpParts parts(x < -64 ? T{-64} : x);
  const T scale = power_of_two(parts.rounded);
  return parts.rest * scale + (scale - 1);
}

/// Above 64, exp(x) - 1 rounds to exp(x).
template <class T>
ANY_DEVICE T expm1(T x) {
  return x > 64 ? exp(x) : std::copysign(expm1_to_64(x), x);
}

template <class T>
ANY_DEVICE T tanh(T x) {
  const T less_one = expm1_to_64(-2 * std::fabs(x));
  return std::copysign(less_one / (less_one + 2), x);
}

template <class T>
ANY_DEVICE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

/// With x = (1 + f) 2^n and s = f / (2 + f), it is n ln(2) + 2 atanh(s).
template <class T>
ANY_DEVICE T log(T x) {
  using F = Format<T>;
  using Bits = typename F::Bits;
  const bool is_subnormal = x < F::least_normal;
  const Bits lowest = std::bit_cast<Bits>(std::numbers::sqrt2_v<T> / 2);
  const Bits bits =
      std::bit_cast<Bits>(is_subnormal ? x * T{0x1p64} : x) + (std::bit_cast<Bits>(T{1}) - lowest);
  const T f = std::bit_cast<T>((bits & ((Bits{1} << F::fraction_bits) - 1)) + lowest) - 1;
  const T n = std::bit_cast<T>((bits >> F::fraction_bits) + std::bit_cast<Bits>(T{F::rounder})) -
              (F::rounder + (is_subnormal ? T{F::bias + 64} : T{F::bias}));
  const T s = f / (2 + f);
  // 2 s is f - s f, and f is exact.
  const T correction = s * (f - series<1, F::is_float ? 4 : 10, LogCoefficient>(s * s) * (s * s));
  const T result = n * F::ln2_head + (f - (correction - n * F::ln2_tail));
  const T special = x == 0 ? T{-F::infinity} : (x < 0 ? T{F::not_a_number} : x);
  return x > 0 && x < F::infinity ? result : special;
}

template <class T>
ANY_DEVICE T log1p(T x) {
  const T sum = 1 + x;
  const T lost = (x - (sum - 1)) / sum;
  return sum == 1 ? x : log(sum) + (sum > 0 && sum < Format<T>::infinity ? lost : 0);
}

template <class T>
ANY_DEVICE T atanh(T x) {
  const T size = std::fabs(x);
  return std::copysign(log1p(2 * size / (1 - size)) / 2, x);
}

ANY_DEVICE inline double normal_cdf(double x) { return 0.5 * std::erfc(-x / std::numbers::sqrt2); }

/// Formula 26.2.17 of Abramowitz and Stegun. Its error is absolute: below 1e-7, plus rounding.
ANY_DEVICE inline float normal_cdf(float x) {
  const float t = 1 / (1 + 0.2316419F * std::fabs(x));
  float sum = 1.330274429F;
  for (const float term : {-1.821255978F, 1.781477937F, -0.356563782F, 0.319381530F}) {
    sum = sum * t + term;
  }
  const float tail = 0.3989422804F * exp_to_zero(-0.5F * x * x) * sum * t;
  return x < 0 ? tail : 1 - tail;
}

template <class T>
ANY_DEVICE T normal_density(T x) {
  return T(std::numbers::inv_sqrtpi / std::numbers::sqrt2) * exp_to_zero(T(-0.5) * x * x);
}

}  // namespace lockstep::detail::math
