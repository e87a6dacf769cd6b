// Arithmetic on shapes and strides.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include <lockstep/array/dtype.h>
#include <lockstep/array/shape.h>

namespace lockstep::detail {

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t by) {
  return (count + by - 1) / by;
}

/// The size of the fewest equal parts of `total` that are at most `most`, a multiple of `unit`.
constexpr std::int64_t even_size(std::int64_t total, std::int64_t most, std::int64_t unit = 1) {
  return divide_up(divide_up(total, divide_up(total, most)), unit) * unit;
}

/// A dimension's number from the front, given one that may count from the back.
int wrap_dim(std::string_view op, std::int64_t dim, const Shape&);

/// The bytes that an array needs. Refuses negative sizes and overflow.
std::size_t checked_bytes(const Shape&, Dtype);

Shape contiguous_strides(const Shape&);
/// The dimensions, from that of the largest stride to that of the smallest.
Shape memory_order(const Shape& strides);
/// Strides that leave no gaps and keep the order of `strides`.
Shape dense_strides_like(const Shape&, const Shape& strides);
/// The permutation that undoes `order`.
Shape inverse_permutation(const Shape& order);
bool repeats_elements(const Shape&, const Shape& strides);
/// How many elements lie from an array's first to just past its last.
std::int64_t extent(const Shape&, const Shape& strides);

/// All but the last two sizes.
inline Shape batch_of(const Shape& matrices) { return matrices.slice(0, matrices.size() - 2); }
inline Shape with_matrix(Shape batch, std::int64_t rows, std::int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

bool broadcasts_to(const Shape& from, const Shape& to);
Shape broadcast_shapes(std::string_view op, const Shape&, const Shape&);

/// `wanted`, with its -1 replaced so that it holds as many elements as `original`.
Shape resolve_reshape(const Shape& original, Shape wanted, std::string_view op = "reshape");
/// The strides with which the same memory has the shape `wanted`, if there are any.
std::optional<Shape> reshaped_strides(const Shape&, const Shape& strides, const Shape& wanted);

/// Dimension coalescing, as in PyTorch's TensorIterator: the fewest nested loops that visit several
/// strided arrays of one shape together, in the first one's memory order. There is always at least
/// one.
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

  /// The offset in each array, in elements, of the element with this linear index.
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
