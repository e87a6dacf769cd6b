// Comparing tensors in tests.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include <lockstep/autograd/tensor.h>

namespace lockstep::test {

/// Whether the shapes are equal, and each value is within tolerance * (1 + |expected|).
/// NaN matches NaN, and an infinity only itself.
inline testing::AssertionResult are_close(const Tensor& actual, const Tensor& expected,
                                          double tolerance = 0) {
  if (actual.shape() != expected.shape()) {
    return testing::AssertionFailure()
           << "the shape is " << actual.shape() << ", not " << expected.shape();
  }
  const std::vector<double> found = actual.to_vector<double>();
  const std::vector<double> wanted = expected.to_vector<double>();
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (found[i] == wanted[i] || (std::isnan(found[i]) && std::isnan(wanted[i]))) continue;
    const double error = std::abs(found[i] - wanted[i]);
    if (std::isfinite(error) && error <= tolerance * (1 + std::abs(wanted[i]))) continue;
    return testing::AssertionFailure() << "element " << i << " of shape " << actual.shape()
                                       << " is " << found[i] << ", not " << wanted[i];
  }
  return testing::AssertionSuccess();
}

inline testing::AssertionResult are_close(const Tensors& actual, const Tensors& expected,
                                          double tolerance = 0) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " tensors, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    testing::AssertionResult result = are_close(actual[i], expected[i], tolerance);
    if (!result) return result << ", in tensor " << i;
  }
  return testing::AssertionSuccess();
}

/// The same against values in row-major order, whatever the shape.
inline testing::AssertionResult holds(const Tensor& actual, const std::vector<double>& expected,
                                      double tolerance = 0) {
  const auto count = static_cast<std::int64_t>(expected.size());
  return are_close(actual.detach().flatten(), Tensor(Array::from_vector(expected, {count})),
                   tolerance);
}

}  // namespace lockstep::test
