// Vectorised functions and strided copies against the standard library and plain loops.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include <lockstep/lockstep.h>

#include "ops/close.h"

namespace lockstep::test {
namespace {

/// Numbers of both signs and of every size, with the special ones.
template <class T>
std::vector<T> numbers_of_every_size() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> numbers{
      0, 1, Limits::infinity(), Limits::quiet_NaN(), Limits::max(), Limits::denorm_min()};
  for (int exponent = Limits::min_exponent - 10; exponent < Limits::max_exponent; ++exponent) {
    const int count = std::abs(exponent) < 11 ? 200 : 2;
    for (int i = 0; i < count; ++i)
      numbers.push_back(std::ldexp(T{1} - static_cast<T>(i + 0.3) / (2 * count), exponent));
  }
  for (const T number : std::vector(numbers)) numbers.push_back(-number);
  return numbers;
}

template <class T>
void expect_within_four_ulps(const char* name, Tensor (*function)(const Tensor&),
                             long double (*exact)(long double)) {
  using Limits = std::numeric_limits<T>;
  const std::vector<T> numbers = numbers_of_every_size<T>();
  const std::vector<T> found =
      function(Tensor(Array::from_vector(numbers, {std::ssize(numbers)}))).template to_vector<T>();
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const auto wanted = static_cast<T>(exact(numbers[i]));
    if (found[i] == wanted || (std::isnan(found[i]) && std::isnan(wanted))) continue;
    ASSERT_LE(std::abs(found[i] - wanted),
              std::max(4 * Limits::epsilon() * std::abs(wanted), Limits::min()))
        << name << " of " << numbers[i] << " is " << found[i];
    ASSERT_TRUE(std::isfinite(wanted)) << name << " of " << numbers[i];
  }
}

template <class T>
void expect_accurate_functions() {
  expect_within_four_ulps<T>("exp", lockstep::exp, expl);
  expect_within_four_ulps<T>("log", lockstep::log, logl);
  expect_within_four_ulps<T>("log1p", lockstep::log1p, log1pl);
  expect_within_four_ulps<T>("tanh", lockstep::tanh, tanhl);
  expect_within_four_ulps<T>("expm1", lockstep::expm1, expm1l);
  expect_within_four_ulps<T>("atanh", [](const Tensor& x) { return atanh(x); }, atanhl);
  expect_within_four_ulps<T>("sin", lockstep::sin, sinl);
  expect_within_four_ulps<T>("erf", lockstep::erf, erfl);
  expect_within_four_ulps<T>("sigmoid", sigmoid, [](long double x) { return 1 / (1 + expl(-x)); });
  expect_within_four_ulps<T>("softplus", softplus,
                             [](long double x) { return x > 99 ? x : log1pl(expl(x)); });
}

TEST(Elementwise, FunctionsAreAccurateAtEverySize) {
  expect_accurate_functions<float>();
  expect_accurate_functions<double>();
}

TEST(Elementwise, AResultDoesNotDependOnItsPlace) {
  const Tensor x = randn({77}) * 3;
  for (const auto function :
       std::initializer_list<Tensor (*)(const Tensor&)>{sin, tanh, erf, expm1}) {
    Tensors alone = x.split(1);
    for (Tensor& each : alone) each = function(each);
    EXPECT_TRUE(are_close(function(x), cat(alone)));
  }
}

TEST(Elementwise, FmodIsExactForSmallAndLargeQuotients) {
  const Tensor divisors = randn({4000});
  for (const double scale : {1e-3, 3.0, 1e5, 1e12}) {
    // Near a multiple of the divisor, the rounded quotient may be too high.
    for (const Tensor& dividends :
         {divisors * rand({4000}) * scale, divisors * floor(rand({4000}) * scale)}) {
      std::vector<double> expected = dividends.to_vector<double>();
      std::ranges::transform(expected, divisors.to_vector<double>(), expected.begin(),
                             [](double a, double b) { return std::fmod(a, b); });
      EXPECT_TRUE(holds(fmod(dividends, divisors), expected));
    }
  }
}

/// How far a view's element lies from its first, given its index in row-major order.
std::int64_t offset_of(const Array& view, std::int64_t index) {
  std::int64_t offset = 0;
  for (int dim = view.dim() - 1; dim >= 0; index /= view.size(dim--)) {
    offset += index % view.size(dim) * view.stride(dim);
  }
  return offset;
}

TEST(Elementwise, CopiesAndSumsFollowEveryOrderOfDimensions) {
  for (const Dtype dtype : {Dtype::float32, Dtype::float64, Dtype::int32}) {
    const Tensor whole = arange(std::int64_t{35} * 2 * 17 * 50).to(dtype).reshape({35, 2, 17, 50});
    for (const Tensor& source : {whole, whole.slice(3, 0, 50, 2)}) {
      Shape order{0, 1, 2, 3};
      while (std::ranges::next_permutation(order).found) {
        const Tensor view = source.permute(order);
        std::vector<double> expected(view.numel());
        for (std::int64_t i = 0; i < view.numel(); ++i) {
          expected[i] = static_cast<double>(offset_of(view, i));
        }
        ASSERT_TRUE(holds(view.contiguous(), expected)) << order;
        ASSERT_TRUE(holds(zeros(view.shape(), {dtype}) + view, expected)) << order;
      }
    }
  }
}

TEST(Elementwise, CopiesOfPairsKeepTheirBitsAtAnyOffsetAndStride) {
  for (const std::int64_t pitch : {2, 3, 4}) {
    // Two of these floats, read as one double, are a signalling NaN.
    std::vector<float> values(pitch * 9 * 2 * 37);
    std::ranges::generate(values,
                          [bits = 0x7ff00001U]() mutable { return std::bit_cast<float>(bits++); });
    const Tensor whole(Array::from_vector(values, {9, 2, 37, pitch}));
    for (std::int64_t first = 0; first + 2 <= pitch; ++first) {
      for (Shape order{0, 1, 2, 3}; std::next_permutation(order.begin(), order.end() - 1);) {
        const Tensor view = whole.narrow(3, first, 2).permute(order);
        const Array copied = view.contiguous();
        for (std::int64_t i = 0; i < view.numel(); ++i) {
          ASSERT_EQ(std::bit_cast<std::uint32_t>(copied.data<float>()[i]),
                    std::bit_cast<std::uint32_t>(values[first + offset_of(view, i)]))
              << "pitch " << pitch << ", first " << first << ", order " << order;
        }
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::test
