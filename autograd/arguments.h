// Argument types that accept several spellings. Programs rarely need to name them.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include <lockstep/array/shape.h>

namespace lockstep::args {

/// A number that remembers whether it was an integer: `ids + 1` keeps its dtype; `ids * 0.5` does
/// not.
struct Number {
  template <std::convertible_to<double> T>
  Number(const T& number)
      : real(static_cast<double>(number)),
        is_integer(std::is_integral_v<decltype(+number)>),
        is_boolean(std::is_same_v<T, bool>) {
    if (is_integer) integer = static_cast<std::int64_t>(+number);
  }

  double real;
  std::int64_t integer = 0;
  bool is_integer = false;
  bool is_boolean = false;  ///< Then it is an integer as well.
};

/// One dimension or size, or several, as in `sum(1)` and `sum({0, 2})`.
struct Dims {
  Dims(std::int64_t dim) : list{dim} {}
  Dims(std::initializer_list<std::int64_t> dims) : list(dims) {}
  Dims(const Shape& dims) : list(dims) {}

  Shape list;
};

/// A height and a width, or one number for both.
struct Size2d {
  Size2d(std::int64_t both) : height(both), width(both) {}
  Size2d(std::int64_t rows, std::int64_t columns) : height(rows), width(columns) {}

  std::int64_t height;
  std::int64_t width;
};

/// A depth, a height and a width, or one number for all three.
struct Size3d {
  Size3d(std::int64_t all) : depth(all), height(all), width(all) {}
  Size3d(std::int64_t planes, std::int64_t rows, std::int64_t columns)
      : depth(planes), height(rows), width(columns) {}

  std::int64_t depth;
  std::int64_t height;
  std::int64_t width;
};

}  // namespace lockstep::args
