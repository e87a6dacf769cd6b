// Conversions between dtypes, and printing.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <numeric>

#include <lockstep/array/array.h>

namespace lockstep::test {
namespace {

using Doubles = std::vector<double>;

Doubles through(Dtype dtype, const Doubles& values) {
  return Array::from_vector(values, {std::ssize(values)}).to(dtype).to_vector<double>();
}

/// Checks every finite value of a 16-bit format against the definition, and the gaps between them.
void expect_ieee(Dtype dtype, int fraction_bits, int bias) {
  const int one = 1 << fraction_bits;
  std::vector<std::uint16_t> patterns(static_cast<std::size_t>(2 * bias + 1) * one);
  std::iota(patterns.begin(), patterns.end(), 0);
  Doubles exact;
  for (const int pattern : patterns) {
    const int exponent = pattern / one;
    const int digits = pattern % one + (exponent > 0 ? one : 0);
    exact.push_back(std::ldexp(digits, std::max(exponent, 1) - bias - fraction_bits));
  }
  EXPECT_EQ(Array::wrap(patterns.data(), {std::ssize(patterns)}, dtype).to_vector<double>(), exact);

  Doubles given;
  Doubles nearest;
  for (std::size_t i = 0; i + 1 < exact.size(); ++i) {
    const double even = exact[i + i % 2];
    const auto between = [&](double part) { return std::lerp(exact[i], exact[i + 1], part); };
    given.insert(given.end(),
                 {exact[i], between(0.49), between(0.5), -between(0.5), between(0.51)});
    nearest.insert(nearest.end(), {exact[i], exact[i], even, -even, exact[i + 1]});
  }
  EXPECT_EQ(through(dtype, given), nearest);

  const double half_gap = (exact.back() - exact[exact.size() - 2]) / 2;
  EXPECT_EQ(through(dtype, {exact.back() + 0.9 * half_gap, exact.back() + half_gap, -INFINITY}),
            (Doubles{exact.back(), INFINITY, -INFINITY}));
  EXPECT_TRUE(std::isnan(through(dtype, {NAN})[0]));
  EXPECT_TRUE(std::signbit(through(dtype, {-0.0})[0]));
}

TEST(Conversion, Float16RoundsToNearestEven) { expect_ieee(Dtype::float16, 10, 15); }

TEST(Conversion, BFloat16RoundsToNearestEven) { expect_ieee(Dtype::bfloat16, 7, 127); }

TEST(Conversion, ToIntegersTruncates) {
  EXPECT_EQ(through(Dtype::int32, {-1.9, 0.5, 2.9}), (Doubles{-1, 0, 2}));
  EXPECT_EQ(through(Dtype::uint8, {255.9, 257}), (Doubles{255, 1}));
  EXPECT_EQ(through(Dtype::boolean, {0, -0.0, 0.1, 256, NAN}), (Doubles{0, 0, 1, 1, 1}));
}

TEST(Printing, NestsBrackets) {
  EXPECT_EQ(to_string(Array::from_vector(Doubles{1, 0.25, -1e-9, NAN}, {2, 2})),
            "[[1, 0.25],\n [-1e-09, nan]]");
  EXPECT_EQ(to_string(Array::from_vector(std::vector{true, false}, {2})), "[true, false]");
  EXPECT_EQ(to_string(Array::full({}, 0x1p40, Dtype::int64)), "1099511627776");
  EXPECT_EQ(to_string(Array::zeros({2, 0})), "[]");
  EXPECT_EQ(to_string(Array()), "undefined");
}

TEST(Printing, ShowsOnlyTheEdgesOfALargeArray) {
  EXPECT_EQ(to_string(Array::full({}, 7).expand({std::int64_t{1} << 40})),
            "[7, 7, 7, ..., 7, 7, 7]");
}

}  // namespace
}  // namespace lockstep::test
