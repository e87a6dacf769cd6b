// exp, tanh and the normal distribution in forms that vectorise. Each is within a few units in the
// last place for float; double, which is there for accuracy, uses the standard library.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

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
