// The files that make_fixtures.py wrote, and what they hold.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <vector>

#include <lockstep/array/array.h>

#include "support/fixture_path.h"

namespace lockstep::test {

inline std::filesystem::path fixture(const std::string& name) {
  return fixture_path("files") / name;
}

inline void expect_array(const Array& array, Dtype dtype, const Shape& shape,
                         const std::vector<double>& values) {
  EXPECT_EQ(to_string(array.dtype()), to_string(dtype));
  EXPECT_EQ(array.shape(), shape);
  EXPECT_EQ(array.to_vector<double>(), values);
}

/// Most fixtures count from 0 to 5.
inline void expect_counting(const Array& array, Dtype dtype) {
  using Values = std::vector<double>;
  expect_array(array, dtype, {2, 3},
               dtype == Dtype::boolean ? Values{0, 1, 1, 1, 1, 1} : Values{0, 1, 2, 3, 4, 5});
}

/// `load` takes the name of an integer type that we lack.
inline void expect_widened(const auto& load) {
  expect_array(load("int8"), Dtype::int32, {3}, {-128, 1, 127});
  expect_array(load("int16"), Dtype::int32, {3}, {-32768, 1, 32767});
  expect_array(load("uint16"), Dtype::int32, {3}, {0, 1, 65535});
  expect_array(load("uint32"), Dtype::int64, {3}, {0, 1, 4294967295});
}

inline const std::vector<Dtype> numpy_dtypes{Dtype::boolean, Dtype::uint8,   Dtype::int32,
                                             Dtype::int64,   Dtype::float16, Dtype::float32,
                                             Dtype::float64};

inline std::string python_name(Dtype dtype) {
  return dtype == Dtype::boolean ? "bool" : to_string(dtype);
}

}  // namespace lockstep::test
