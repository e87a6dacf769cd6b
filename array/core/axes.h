#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <lockstep/array/core/geometry.h>

namespace lockstep::detail {

/// The fewest nested loops that visit several strided arrays of one shape together, in the first
/// one's memory order. There is always at least one.
template <std::size_t count>
struct Axes {
  using Offsets = std::array<std::int64_t, count>;
  struct Axis {
    std::int64_t size = 0;
    Offsets strides{};
  };

  /// Empty strides stand for an array that is absent.
  Axes(const Shape& shape, const std::array<Shape, count>& strides) {
    const Shape order = memory_order(strides[0]);
    for (std::size_t place = order.size(); place-- > 0;) {
      const auto dim = static_cast<std::size_t>(order[place]);
      if (shape[dim] == 1) continue;
      Axis axis{.size = shape[dim]};
      for (std::size_t i = 0; i < count; ++i) {
        axis.strides[i] = strides[i].empty() ? 0 : strides[i][dim];
      }
      add_outer(axis);
    }
    if (depth == 0) add_outer({.size = 1});
  }

  /// Where the visit's element of this number lies in each array, in elements.
  constexpr Offsets offsets(std::int64_t number) const {
    Offsets found{};
    for (std::size_t axis = 0; axis < depth; ++axis) {
      const std::int64_t outer = axis + 1 == depth ? 0 : number / axes[axis].size;
      const std::int64_t place = number - outer * axes[axis].size;
      for (std::size_t i = 0; i < count; ++i) found[i] += place * axes[axis].strides[i];
      number = outer;
    }
    return found;
  }

  std::array<Axis, Shape::max_size> axes;  ///< Innermost first.
  std::size_t depth = 0;

 private:
  /// An axis that continues the one inside it, in every array, merges with it.
  void add_outer(const Axis& outer) {
    bool continues = depth > 0;
    for (std::size_t i = 0; continues && i < count; ++i) {
      continues = outer.strides[i] == axes[depth - 1].strides[i] * axes[depth - 1].size;
    }
    if (continues) {
      axes[depth - 1].size *= outer.size;
    } else {
      axes[depth++] = outer;
    }
  }
};

}  // namespace lockstep::detail
